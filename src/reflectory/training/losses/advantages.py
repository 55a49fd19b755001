"""Advantages: how much to reinforce each token that the policy wrote."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from reflectory.engine.trajectory import Trajectory
from reflectory.training.batch import Batch

STD_EPSILON = 1e-6

Deviation = Literal["sample", "population", "none"]
Advantage = Callable[[Batch], Tensor]  # [positions]
ShapedReward = Callable[[Batch, Trajectory], float]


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
    reward: ShapedReward = outcome

    def __call__(self, batch: Batch) -> Tensor:
        rewards = [self.reward(batch, trajectory) for trajectory in batch.trajectories]
        return relative_to_group(batch, rewards, self.std)


@dataclass(frozen=True)
class TurnRelative:
    """Each turn has its episode's reward, standardised among all the turns of its group."""

    std: Deviation = "sample"
    reward: ShapedReward = outcome
    invalid_penalty: float = 0.0  # comes off the reward of a turn whose action was invalid

    def __call__(self, batch: Batch) -> Tensor:
        by_turn: dict[tuple[int, int], float] = {}
        for rows in batch.groups:
            rewards = {}
            for row in rows:
                episode = batch.trajectories[row]
                for turn in episode.trained_turns:
                    penalty = self.invalid_penalty * (turn in episode.invalid_turns)
                    rewards[row, turn] = self.reward(batch, episode) - penalty
            by_turn |= zip(
                rewards, _within_group(batch, [*rewards.values()], self.std), strict=True
            )
        episodes = enumerate(batch.trajectories)
        advantages = [by_turn[row, t.turns[p]] for row, t in episodes for p in t.trained_positions]
        return torch.tensor(advantages, device=batch.rows.device)


def relative_to_group(batch: Batch, rewards: Sequence[float], std: Deviation) -> Tensor:
    advantages = np.zeros(len(rewards))
    for rows in batch.groups:
        advantages[rows] = _within_group(batch, [rewards[row] for row in rows], std)
    return batch.spread(advantages.tolist())


def _within_group(batch: Batch, rewards: Sequence[float], std: Deviation) -> list[float]:
    advantages = standardised(rewards, std)
    batch.step.log("tied_groups", not any(advantages))
    return advantages


def standardised(rewards: Sequence[float], std: Deviation) -> list[float]:
    """Less their mean, and divided by their deviation. Equal rewards all give exactly 0."""
    values = np.array(rewards)
    # Seen directly: a deviation of equal values can be rounding noise rather than 0.
    if np.isclose(values.max(), values.min(), rtol=1e-9, atol=1e-12):
        return [0.0] * len(values)
    deviation = 1 if std == "none" else values.std(ddof=int(std == "sample")) + STD_EPSILON
    return [*map(float, (values - values.mean()) / deviation)]
