"""Advantages: how much to reinforce each token that the policy wrote."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Trajectory
from reflectory.training.batch import Batch

STD_EPSILON = 1e-6

Deviation = Literal["sample", "population", "none"]
Advantage = Callable[[Batch], Tensor]  # [positions]
Reward = Callable[[Batch, Trajectory], float]


def outcome(batch: Batch, trajectory: Trajectory) -> float:
    assert trajectory.reward is not None
    return trajectory.reward


@dataclass(frozen=True)
class OverlongPenalty:
    """The outcome, less a penalty that rises to 1 over the last share of the length limit."""

    buffer_share: float

    def __call__(self, batch: Batch, trajectory: Trajectory) -> float:
        limit = batch.step.training.max_new_tokens
        buffer = self.buffer_share * limit
        excess = len(trajectory.trained_positions) - (limit - buffer)
        return outcome(batch, trajectory) - (min(excess / buffer, 1) if excess > 0 < buffer else 0)


@dataclass(frozen=True)
class GroupRelative:
    """A trajectory's reward, standardised within its group."""

    std: Deviation = "sample"
    reward: Reward = outcome

    def __call__(self, batch: Batch) -> Tensor:
        rewards = np.array([self.reward(batch, t) for t in batch.trajectories])
        advantages = np.zeros_like(rewards)
        for rows in batch.groups:
            group = rewards[rows]
            # Seen directly: a deviation of equal values can be rounding noise rather than 0.
            tied = bool(np.isclose(group.max(), group.min(), rtol=1e-9, atol=1e-12))
            batch.step.log("tied_groups", tied)
            if not tied:
                deviation = group.std(ddof=int(self.std == "sample")) + STD_EPSILON
                advantages[rows] = (group - group.mean()) / (1 if self.std == "none" else deviation)
        return batch.spread(advantages.tolist())


def log_ratios(batch: Batch, teacher: View) -> Tensor:
    """[positions]: ln q(y) - ln p(y), and 0 where the teacher has no opinion."""
    scores, read = batch.scores(teacher), batch.spread([*map(teacher.reads, batch.trajectories)])
    return (scores.sampled - batch.sampler_logprobs) * (scores.knows_token & read)


@dataclass(frozen=True)
class TeacherLogRatio:
    """ln q(y) - ln p(y): as a policy gradient, it descends the reverse KL in expectation."""

    teacher: View

    def __call__(self, batch: Batch) -> Tensor:
        ratios = log_ratios(batch, self.teacher)
        batch.step.log("teacher_reward", ratios.mean().item())
        return ratios
