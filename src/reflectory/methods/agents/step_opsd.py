from dataclasses import dataclass, replace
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
from reflectory.training.losses.advantages import Advantage
from reflectory.training.objective import Objective, Setup, Snapshot
from reflectory.training.settings import UnitInterval


class StepOpsd(Grpo):
    """GRPO, with a failure's tokens weighted by a recent policy that has seen a sibling succeed."""

    paper: ClassVar[str] = "arXiv:2605.27140"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.SNAPSHOT}

    name: str = "step_opsd"
    prompt: Annotated[str, with_placeholders("question", "success")] = (
        "{question}\n\nThis attempt succeeded:\n{success}"
    )
    """With `{question}` and `{success}`."""
    mix: UnitInterval = 0.2
    """The paper's lambda, at the first step."""
    transition_end: float = Field(default=1 / 3, gt=0)
    """The share of the steps by which it has fallen to 0."""
    weight_clip: UnitInterval = 0.2
    """How far from 1 a token's weight may go."""
    refresh_every: PositiveInt = 10
    """Steps between two copies of the policy."""
    kl: NonNegativeFloat = 0.01

    def objective(self, setup: Setup) -> Objective:
        teacher = Snapshot(setup, self.refresh_every)
        host = self.objective_with(setup, WeighedBySibling(self, self.advantage(setup), teacher))
        return replace(host, reviews=(self.show_successes,), snapshot=teacher)

    def show_successes(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        firsts = {t.request.group: t.text for t in reversed(episodes) if t.correct}

        def told(failure: Trajectory) -> Trajectory:
            request, success = failure.request, firsts[failure.request.group]
            context = in_context(self.prompt, "success", success, question=request.problem.question)
            return replace(failure, request=request.showing(HINDSIGHT, context))

        return [told(t) if not t.correct and t.request.group in firsts else t for t in episodes]


@dataclass(frozen=True)
class WeighedBySibling:
    settings: StepOpsd
    base: Advantage
    teacher: Snapshot

    def __call__(self, batch: Batch) -> Tensor:
        advantages, settings, step = self.base(batch), self.settings, batch.step
        mix = settings.mix * max(
            1 - step.number / (settings.transition_end * step.training.steps), 0
        )
        told = batch.spread([HINDSIGHT in t.request.contexts for t in batch.trajectories])
        if not (mix and told.any()):
            return advantages
        gaps = batch.scores(View(self.teacher.model, HINDSIGHT)).sampled - batch.sampler_logprobs
        weighed = reweighed(advantages, gaps * told, mix, settings.weight_clip)
        return weighed * budget_scales(weighed, turn_of_each_position(batch), batch.rows)


def reweighed(advantages: Tensor, gaps: Tensor, mix: float, clip: float) -> Tensor:
    weights = (2 * (advantages.sign() * gaps).sigmoid()).clamp(1 - clip, 1 + clip)
    return advantages * (1 - mix + mix * weights)


def budget_scales(advantages: Tensor, turns: Tensor, rows: Tensor) -> Tensor:
    """What gives each turn of an episode about the same mean weight."""
    sizes = mean_within(turns, advantages.abs())
    one_for_each_turn = 1 / torch.bincount(turns)[turns]
    return (mean_within(rows, sizes, one_for_each_turn) / (sizes + 1e-6)).clamp(0.5, 2)
