"""Loss smoothing: a gradual change from one objective to the next (arXiv:2607.00634).

    a    = min(n / (transition_end * N), 1)                            `LossSmoothing.host_weight`
    loss = (1 - a) * the earlier method's loss + a * the host's loss   `LossSmoothing.plan`

n is the step, counted from 0, and N is the number of steps in the phase. The linear ramp is our
reading of the paper's abstract.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

from pydantic import model_validator

from reflectory.methods.attachment import Attachment
from reflectory.methods.base import AnyMethod, Hook, Method
from reflectory.training.batch import Step
from reflectory.training.losses.signals import LossBatch
from reflectory.training.objective import Gradient, Objective, Plan, Setup, one_batch
from reflectory.training.settings import UnitInterval


class LossSmoothing(Attachment):
    """Loss smoothing moves gradually from the previous phase's objective to the new one."""

    paper: ClassVar[str] = "arXiv:2607.00634"
    has_own_plan: ClassVar[bool] = True
    removes: ClassVar[tuple[Hook, ...]] = (Hook.SNAPSHOT,)

    name: str = "loss_smoothing"
    fades_out: AnyMethod | None = None
    """The method whose loss is faded out. By default, it is the method of the arm's previous
    phase."""
    transition_end: UnitInterval = 0.1
    """The fraction of the training steps over which the loss moves to the base method's."""

    @model_validator(mode="after")
    def _can_fade(self) -> Self:
        if self.fades_out and Hook.OBJECTIVE not in self.fades_out.hooks:
            raise ValueError(f"{self.fades_out.name} has no one objective that could be faded out")
        if self.fades_out and Hook.SNAPSHOT not in self.fades_out.hooks:
            self.require(Hook.SNAPSHOT)
        return self

    def following(self, previous: Method | None) -> Self:
        while isinstance(previous, LossSmoothing):  # its own transition is over
            previous = previous.host
        if not (source := self.fades_out or previous):
            raise ValueError(
                "loss_smoothing needs an earlier phase, or a method that it `fades_out`"
            )
        return self.model_validate(dict(super().following(previous)) | {"fades_out": source})

    def attach(self, host: Objective, setup: Setup) -> Objective:
        assert self.fades_out
        faded = self.fades_out.objective(setup)
        plan = partial(self.plan, faded, host.plan or one_batch)
        return replace(host, plan=plan, snapshot=host.snapshot or faded.snapshot)

    def host_weight(self, step: Step) -> float:
        span = self.transition_end * step.training.steps
        return min(step.number / span, 1) if span else 1

    def plan(
        self, faded: Objective, host_plan: Plan, host: Objective, step: Step, gradient: Gradient
    ) -> list[LossBatch]:
        step.log("host_weight", weight := self.host_weight(step))
        # The host also runs at weight 0, since a method may set itself up in its first step.
        new = host_plan(host, step, gradient)
        if weight == 1:
            return new
        old = faded.loss_batches(step.aside(step.memory.setdefault("source", {})), gradient)
        for name, batches in {"host": new, "faded": old}.items():
            step.log(f"grad_norm/{name}", float(gradient(batches).norm()) if batches else 0)
        shares = [*((weight, one) for one in new), *((1 - weight, one) for one in old)]
        return [replace(one, weight=share * one.weight) for share, one in shares if share]
