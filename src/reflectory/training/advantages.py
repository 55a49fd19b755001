"""Advantages: how much to reinforce each token that the policy wrote."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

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
        turns = Counter(trajectory.turns[p] for p in trajectory.trained_positions)
        excess = max(turns.values(), default=0) - (limit - buffer)  # the limit is of one turn
        return outcome(batch, trajectory) - (min(excess / buffer, 1) if excess > 0 < buffer else 0)


@dataclass(frozen=True)
class GroupRelative:
    """A trajectory's reward, standardised within its group."""

    std: Deviation = "sample"
    reward: Reward = outcome

    def __call__(self, batch: Batch) -> Tensor:
        rewards = [self.reward(batch, trajectory) for trajectory in batch.trajectories]
        return relative_to_group(batch, rewards, self.std)


def relative_to_group(batch: Batch, rewards: Sequence[float], std: Deviation) -> Tensor:
    advantages = np.zeros(len(rewards))
    for rows in batch.groups:
        group = np.array([rewards[row] for row in rows])
        # Seen directly: a deviation of equal values can be rounding noise rather than 0.
        tied = bool(np.isclose(group.max(), group.min(), rtol=1e-9, atol=1e-12))
        batch.step.log("tied_groups", tied)
        if not tied:
            deviation = group.std(ddof=int(std == "sample")) + STD_EPSILON
            advantages[rows] = (group - group.mean()) / (1 if std == "none" else deviation)
    return batch.spread(advantages.tolist())
