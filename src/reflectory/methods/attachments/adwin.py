"""ADWIN: on-policy distillation in an adaptive window (arXiv:2605.28396).

    g(h) = the host's gradient on the first h tokens of some full replies   `Adwin.choose_window`
    h    = the first of shortest, 2 * shortest, 4 * shortest and so on      `Adwin.choose_window`
           with cos(g(h), g(all tokens)) >= threshold, or else the length limit
    loss = the host's loss on replies that stop after h tokens              `generate_prefixes`

The window h is chosen again after every `refresh_every` steps. This rule is our reading of the
paper's abstract.
"""

from copy import deepcopy
from dataclasses import replace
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
    """ADWIN samples only as long a prefix as gives nearly the whole reply's gradient."""

    paper: ClassVar[str] = "arXiv:2605.28396"
    has_own_plan: ClassVar[bool] = True
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD
    needs: ClassVar[tuple[Hook, ...]] = (Hook.UNFINISHED,)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.GRADES,)
    plays_episodes: ClassVar[bool] = False

    name: str = "adwin"
    shortest: PositiveInt = 16
    """The length in tokens of the first window that is tried. Each further one is twice as long."""
    threshold: float = Field(default=0.7, ge=-1, le=1)
    """The lowest cosine similarity between a window's gradient and the whole reply's at which the
    window is accepted."""
    refresh_every: PositiveInt = 10
    """The number of steps after which the window is chosen again."""
    refresh_prompts: PositiveInt = 4
    """The number of prompts that are answered in full each time the window is chosen."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, plan=partial(self.plan, host.plan or one_batch))

    def plan(
        self, host_plan: Plan, objective: Objective, step: Step, gradient: Gradient
    ) -> list[LossBatch]:
        if step.number % self.refresh_every == 0:
            probe = step.aside(deepcopy(step.memory), prompts_per_step=self.refresh_prompts)
            step.memory["window"] = self.choose_window(objective, probe, gradient)
        step.log("window", window := step.memory["window"])
        if window < step.training.max_new_tokens:
            generate = objective.generate or generate_with_policy
            objective = replace(objective, generate=partial(generate_prefixes, generate, window))
        return host_plan(objective, step, gradient)

    def choose_window(self, objective: Objective, probe: Step, gradient: Gradient) -> int:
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


def generate_prefixes(
    generate: Generate, window: int, step: Step, requests: list[Request], seed: int
) -> list[Trajectory]:
    shortened = step.training.model_copy(update={"max_new_tokens": window})
    replies = generate(replace(step, training=shortened), requests, seed)
    # The replies that fit the window are not a fair sample, so none is graded.
    return [replace(reply.paused_after(window), ending=Ending.PAUSED) for reply in replies]
