from dataclasses import dataclass, replace
from typing import ClassVar, Self

from pydantic import model_validator

from reflectory.methods.attachment import Attachment
from reflectory.methods.base import AnyMethod, Hook, Method
from reflectory.training.batch import Step
from reflectory.training.losses.signals import LossBatch
from reflectory.training.objective import Gradient, Objective, Plan, Setup, one_batch
from reflectory.training.settings import UnitInterval


class LossSmoothing(Attachment):
    """Hand over from the previous phase's objective gradually."""

    paper: ClassVar[str] = "arXiv:2607.00634"
    removes: ClassVar[tuple[Hook, ...]] = (Hook.SNAPSHOT,)

    name: str = "loss_smoothing"
    fades_out: AnyMethod | None = None
    """What is faded out. By default, the method of the arm's previous phase."""
    transition_end: UnitInterval = 0.1
    """The share of the steps that the hand-over takes."""

    @model_validator(mode="after")
    def _can_fade(self) -> Self:
        if self.fades_out and Hook.OBJECTIVE not in self.fades_out.hooks:
            raise ValueError(f"{self.fades_out.name} has no one objective that could be faded out")
        if self.fades_out and Hook.SNAPSHOT not in self.fades_out.hooks:
            self.require(Hook.SNAPSHOT)
        return self

    def following(self, previous: Method | None) -> Self:
        while isinstance(previous, LossSmoothing):  # its own hand-over is done
            previous = previous.host
        if not (source := self.fades_out or previous):
            raise ValueError(
                "loss_smoothing needs an earlier phase, or a method that it `fades_out`"
            )
        return self.model_validate(dict(super().following(previous)) | {"fades_out": source})

    def attach(self, host: Objective, setup: Setup) -> Objective:
        assert self.fades_out
        source = self.fades_out.objective(setup)
        plan = HandOver(source, host.plan or one_batch, self.transition_end)
        return replace(host, plan=plan, snapshot=host.snapshot or source.snapshot)


@dataclass(frozen=True)
class HandOver:
    source: Objective
    usual: Plan
    over: float

    def __call__(self, target: Objective, step: Step, gradient: Gradient) -> list[LossBatch]:
        span = self.over * step.training.steps
        step.log("host_weight", weight := min(step.number / span, 1) if span else 1)
        # It also runs at weight 0, since a method may set itself up in its first step.
        new = self.usual(target, step, gradient)
        if weight == 1:
            return new
        aside = step.aside(step.memory.setdefault("source", {}))
        old = self.source.loss_batches(aside, gradient)
        for name, batches in {"host": new, "faded": old}.items():
            step.log(f"grad_norm/{name}", float(gradient(batches).norm()) if batches else 0)
        shares = [*((weight, one) for one in new), *((1 - weight, one) for one in old)]
        return [replace(one, weight=share * one.weight) for share, one in shares if share]
