"""TurnSight: turn-level hindsight for agents (arXiv:2608.04007).

    D_d  = a turn's mean of ln start(y | H_d) - ln p_old(y)          `Turnsight.hindsight_gaps`
    D    = the largest of D_1, D_2, D_3 with the majority's sign     `majority_gap`
    Z    = (D - mean(D)) / (std(D) + 1e-6), over the group's tokens  `turn_weights`
    w    = 1 + strength * tanh(sign(A) * Z)                          `turn_weights`
    A'   = A * (1 - mix + mix * w)                                   `Turnsight.weighted_advantage`
    loss = GRPO's loss, with the advantage A'                        `Grpo.loss_term`

A is GRPO's advantage, y is a sampled token, p_old is the policy when it sampled, and start is the
policy when the phase began. The hindsight H_d holds the actions and results of d turns, beginning
with the one that is scored.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import HINDSIGHT, Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Batch, logprobs_under, mean_within, turn_of_each_position
from reflectory.training.losses.advantages import STD_EPSILON
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval

DEPTHS = (1, 2, 3)


class Turnsight(Grpo):
    """TurnSight is GRPO with each turn weighted by how it looks once its results are known."""

    paper: ClassVar[str] = "arXiv:2608.04007"
    offers: ClassVar[frozenset[Hook]] = REINFORCING

    name: str = "turnsight"
    prompt: Annotated[str, with_placeholders("question", "hindsight")] = (
        "{question}\n\nThese steps come later, with their results:\n{hindsight}"
    )
    """The prompt under which a turn is scored again. It must contain `{question}` and
    `{hindsight}`."""
    mix: UnitInterval = 0.5
    """How much of the turn weights is mixed into the advantage. It is the paper's lambda, and 0
    gives plain GRPO."""
    strength: UnitInterval = 0.5
    """The furthest that a turn's weight may be from 1. It is the paper's epsilon."""

    def objective(self, setup: Setup) -> Objective:
        start = View(setup.start, HINDSIGHT)
        return self.objective_with(setup, partial(self.weighted_advantage, start=start))

    def weighted_advantage(self, batch: Batch, start: View) -> Tensor:
        advantages = self.advantage(batch)
        if not (self.mix and advantages.any()):
            return advantages
        gaps = majority_gap(
            torch.stack([self.hindsight_gaps(batch, start, depth) for depth in DEPTHS])
        )
        batch.step.log("hindsight_gap", gaps.mean().item())
        groups = batch.spread([t.request.group for t in batch.trajectories])
        weights = turn_weights(advantages, gaps, groups, self.strength)
        return advantages * (1 - self.mix + self.mix * weights)

    def hindsight_gaps(self, batch: Batch, start: View, depth: int) -> Tensor:
        """[positions]: D_d of the turn that each position belongs to."""
        turns = [
            self._with_hindsight(episode, turn, depth)
            for episode in batch.trajectories
            for turn in episode.trained_turns
        ]
        gaps = logprobs_under(start, batch.step, turns) - batch.sampler_logprobs
        return mean_within(turn_of_each_position(batch), gaps)

    def _with_hindsight(self, episode: Trajectory, turn: int, depth: int) -> Trajectory:
        later = transcript(episode.dialogue[2 * turn : 2 * (turn + depth)]) or episode.text
        request = episode.request
        context = in_context(self.prompt, "hindsight", later, question=request.problem.question)
        return replace(episode.only_turn(turn), request=request.showing(HINDSIGHT, context))


def majority_gap(gaps: Tensor) -> Tensor:
    """[depths, positions] -> [positions]: the largest gap of the sign that most depths have."""
    mostly_up = 2 * (gaps >= 0).sum(0) > len(gaps)
    return torch.where(mostly_up, gaps.amax(0), gaps.amin(0))


def turn_weights(advantages: Tensor, gaps: Tensor, groups: Tensor, strength: float) -> Tensor:
    """All are [positions], and `groups` says which group each position belongs to."""
    centred = gaps - mean_within(groups, gaps)
    standardised = centred / (mean_within(groups, centred**2).sqrt() + STD_EPSILON)
    return 1 + strength * (advantages.sign() * standardised).tanh()
