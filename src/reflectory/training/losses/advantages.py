"""Advantages: how much to reinforce each token that the policy wrote."""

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


def group_advantages(batch: Batch, rewards: Sequence[float], std: Deviation = "sample") -> Tensor:
    """GRPO's advantage: each reward, standardised among the replies to the same prompt.

    There is one reward for each trajectory. Every token of a trajectory gets its advantage.
    """
    advantages = np.zeros(len(rewards))  # [trajectories]
    for rows in batch.groups:
        advantages[rows] = standardised([rewards[row] for row in rows], std)
        batch.step.log("tied_groups", not advantages[rows].any())
    return batch.spread(advantages.tolist())  # [positions]


def standardised(rewards: Sequence[float], std: Deviation) -> list[float]:
    """(R - mean(R)) / (std(R) + 1e-6). Equal rewards all give exactly 0."""
    values = np.array(rewards)
    # The standard deviation of equal values can be rounding noise rather than 0.
    if np.isclose(values.max(), values.min(), rtol=1e-9, atol=1e-12):
        return [0.0] * len(values)
    deviation = 1 if std == "none" else values.std(ddof=int(std == "sample")) + STD_EPSILON
    return [*map(float, (values - values.mean()) / deviation)]


def outcome_reward(trajectory: Trajectory) -> float:
    """The reward that the grader, reward function or environment gave."""
    assert trajectory.reward is not None
    return trajectory.reward


@dataclass(frozen=True)
class GroupRelative:
    """GRPO's advantage of the outcome reward, in the form that `PolicyGradient` takes."""

    std: Deviation = "sample"

    def __call__(self, batch: Batch) -> Tensor:
        return group_advantages(batch, [outcome_reward(t) for t in batch.trajectories], self.std)
