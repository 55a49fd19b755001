from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.training.batch import Step
from reflectory.training.losses.signals import LossBatch
from reflectory.training.objective import Gradient, Objective, Plan, Setup, one_batch
from reflectory.training.rollouts import Generate, generate_with_policy


class Adwin(Attachment):
    """Sample only as long a prefix as gives nearly the whole reply's gradient."""

    paper: ClassVar[str] = "arXiv:2605.28396"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD
    needs: ClassVar[tuple[Hook, ...]] = (Hook.UNFINISHED,)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.GRADES,)
    plays_episodes: ClassVar[bool] = False

    name: str = "adwin"
    shortest: PositiveInt = 16
    """The first window to try. Each further one is twice as long."""
    threshold: float = Field(default=0.7, ge=-1, le=1)
    """The least cosine between a window's gradient and the whole reply's."""
    refresh_every: PositiveInt = 10
    """Steps between two choices of the window."""
    refresh_prompts: PositiveInt = 4
    """Prompts that are answered in full for each choice."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, plan=partial(self.plan, host.plan or one_batch))

    def plan(
        self, usual: Plan, objective: Objective, step: Step, gradient: Gradient
    ) -> list[LossBatch]:
        if step.number % self.refresh_every == 0:
            probe = step.aside(deepcopy(step.memory), prompts_per_step=self.refresh_prompts)
            step.memory["window"] = self.window(objective, probe, gradient)
        step.log("window", window := step.memory["window"])
        if window < step.training.max_new_tokens:
            objective = replace(
                objective, generate=Windowed(objective.generate or generate_with_policy, window)
            )
        return usual(objective, step, gradient)

    def window(self, objective: Objective, probe: Step, gradient: Gradient) -> int:
        window, limit = self.shortest, probe.training.max_new_tokens
        if window >= limit or not (whole := objective.collect(probe)):
            return limit

        def direction(replies: list[Trajectory]) -> Tensor:
            found = gradient([objective.loss_batch(probe, replies)])
            return torch.nn.functional.normalize(found.double(), dim=0)

        full = direction(whole)
        while window < max(len(reply.trained_positions) for reply in whole):
            if direction([reply.paused_after(window) for reply in whole]) @ full >= self.threshold:
                return window
            window *= 2
        return limit


@dataclass(frozen=True)
class Windowed:
    usual: Generate
    window: int

    def __call__(self, step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
        brief = step.training.model_copy(update={"max_new_tokens": self.window})
        made = self.usual(replace(step, training=brief), requests, seed)
        # The replies that fit the window are not a fair sample, so none is graded.
        return [replace(t.paused_after(self.window), ending=Ending.PAUSED) for t in made]
