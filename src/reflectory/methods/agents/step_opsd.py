"""StepOPSD: step-aware self-distillation for agents (arXiv:2605.27140).

    D    = ln q(y | a success of the same group) - ln p_old(y)      `StepOpsd.weighted_advantage`
    w    = clip(2 * sigmoid(sign(A) * D), 1 +/- weight_clip)        `reweighted`
    A'   = A * (1 - lambda + lambda * w)                            `reweighted`
    A''  = A' * clip(the episode's mean of m / (m + 1e-6), 0.5, 2)  `budget_scales`
    loss = GRPO's loss, with the advantage A''                      `Grpo.loss_term`

A is GRPO's advantage, y is a sampled token, p_old is the policy when it sampled, and q is a recent
copy of the policy. D is 0 unless the episode failed and another in its group succeeded. lambda
falls linearly from `mix` to 0, and m is a turn's mean of |A'|.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import HINDSIGHT, Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Batch, Step, mean_within, turn_of_each_position
from reflectory.training.objective import Objective, Setup, Snapshot
from reflectory.training.settings import UnitInterval


class StepOpsd(Grpo):
    """StepOPSD is GRPO with a failure's tokens weighted in view of a success from its group."""

    paper: ClassVar[str] = "arXiv:2605.27140"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.SNAPSHOT}

    name: str = "step_opsd"
    prompt: Annotated[str, with_placeholders("question", "success")] = (
        "{question}\n\nThis attempt succeeded:\n{success}"
    )
    """The prompt under which a failure is scored again. It must contain `{question}` and
    `{success}`."""
    mix: UnitInterval = 0.2
    """How much of the token weights is mixed into the advantage at the first step. It is the
    paper's lambda."""
    transition_end: float = Field(default=1 / 3, gt=0)
    """The fraction of the training steps by which `mix` has fallen to 0."""
    weight_clip: UnitInterval = 0.2
    """The furthest that a token's weight may be from 1."""
    refresh_every: PositiveInt = 10
    """The number of steps after which the copy of the policy that scores the failures is
    renewed."""
    kl: NonNegativeFloat = 0.01

    def objective(self, setup: Setup) -> Objective:
        teacher = Snapshot(setup, self.refresh_every)
        grpo = self.objective_with(setup, partial(self.weighted_advantage, teacher=teacher))
        return replace(grpo, reviews=(self.show_successes,), snapshot=teacher)

    def weighted_advantage(self, batch: Batch, teacher: Snapshot) -> Tensor:
        advantages, step = self.advantage(batch), batch.step
        mix = self.mix * max(1 - step.number / (self.transition_end * step.training.steps), 0)
        has_hindsight = batch.spread([HINDSIGHT in t.request.contexts for t in batch.trajectories])
        if not (mix and has_hindsight.any()):
            return advantages
        gaps = batch.scores(View(teacher.model, HINDSIGHT)).sampled - batch.sampler_logprobs
        weighted = reweighted(advantages, gaps * has_hindsight, mix, self.weight_clip)
        return weighted * budget_scales(weighted, turn_of_each_position(batch), batch.rows)

    def show_successes(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        """Each failure gets its group's first success as hindsight."""
        successes = {t.request.group: t.text for t in reversed(episodes) if t.correct}
        shown = []
        for episode in episodes:
            request = episode.request
            if not episode.correct and request.group in successes:
                success, question = successes[request.group], request.problem.question
                context = in_context(self.prompt, "success", success, question=question)
                episode = replace(episode, request=request.showing(HINDSIGHT, context))
            shown.append(episode)
        return shown


def reweighted(advantages: Tensor, gaps: Tensor, mix: float, clip: float) -> Tensor:
    """[positions]: A' from A and D."""
    weights = (2 * (advantages.sign() * gaps).sigmoid()).clamp(1 - clip, 1 + clip)
    return advantages * (1 - mix + mix * weights)


def budget_scales(advantages: Tensor, turns: Tensor, rows: Tensor) -> Tensor:
    """[positions]: the factors that give each turn of an episode about the same mean |A'|."""
    sizes = mean_within(turns, advantages.abs())
    one_for_each_turn = 1 / torch.bincount(turns)[turns]
    return (mean_within(rows, sizes, one_for_each_turn) / (sizes + 1e-6)).clamp(0.5, 2)
