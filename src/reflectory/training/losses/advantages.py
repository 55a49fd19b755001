"""Advantages: how much to reinforce each token that the policy wrote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import Tensor

from reflectory.engine.trajectory import Trajectory
from reflectory.training.batch import Batch, Step, rows_by_group

STD_EPSILON = 1e-6
# A reward that varies less than this, as a judge does that is sure of every reply, is only noise.
TIED_BELOW = 1e-4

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


def stage_advantages(batch: Batch, std: Deviation = "sample") -> Tensor:
    """[positions]: each stage's reward, standardised among that stage's in the group.

    A trajectory without `stages` is one stage, which has its outcome reward.
    """
    stages = [
        t.stages or ((len(t.trained_positions), outcome_reward(t)),) for t in batch.trajectories
    ]
    advantages: dict[int, Sequence[float]] = {}  # by row, for each stage
    for rows in batch.groups:
        by_stage = zip(*([reward for _, reward in stages[row]] for row in rows), strict=True)
        standard = np.array([standardised(rewards, std) for rewards in by_stage])  # [stages, rows]
        advantages |= zip(rows, standard.T.tolist(), strict=True)
        batch.step.log("tied_groups", not standard.any())
    values = [value for row in range(len(stages)) for value in advantages[row]]
    lengths = [length for own in stages for length, _ in own]
    return batch.sampler_logprobs.new_tensor(np.repeat(values, lengths))


def standardised(rewards: Sequence[float], std: Deviation) -> list[float]:
    """(R - mean(R)) / (std(R) + 1e-6). Equal rewards all give exactly 0."""
    values = np.array(rewards)
    # The standard deviation of equal values can be rounding noise rather than 0.
    if np.isclose(values.max(), values.min(), rtol=1e-9, atol=1e-12):
        return [0.0] * len(values)
    deviation = 1 if std == "none" else values.std(ddof=int(std == "sample")) + STD_EPSILON
    return [*map(float, (values - values.mean()) / deviation)]


def outcome_reward(trajectory: Trajectory) -> float:
    """The reward that the grader or environment gave, unless a method has shaped it."""
    assert trajectory.reward is not None
    return trajectory.reward if trajectory.shaped_reward is None else trajectory.shaped_reward


def with_parts(step: Step, trajectory: Trajectory, **parts: tuple[float, float]) -> Trajectory:
    """It is learnt from by the weighted sum of these parts, each a weight and a value.

    Its `reward` stays the grader's, so that accuracy and mining keep their meaning.
    """
    for name, (_, value) in parts.items():
        step.log(f"shaping/{name}", value)
    return replace(
        trajectory,
        shaped_reward=sum(weight * value for weight, value in parts.values()),
        reward_weights={name: weight for name, (weight, _) in parts.items()},
        reward_parts={name: float(value) for name, (_, value) in parts.items()},
    )


def with_normalised_rewards(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """R = sum_k w_k * (r_k - mean(r_k)) / std(r_k), within the group.

    This is GDPO's sum (Liu et al., arXiv:2601.05242). A reward that does not apply to a reply
    adds 0, as an average one does.
    """
    found = list(trajectories)
    for rows in rows_by_group(t.request.group for t in trajectories):
        group = {row: trajectories[row] for row in rows}
        if not all(t.reward_weights for t in group.values()):
            continue
        sums = dict.fromkeys(rows, 0.0)
        for name in sorted({name for t in group.values() for name in t.reward_weights}):
            raw = {row: t.reward_parts[name] for row, t in group.items() if name in t.reward_parts}
            centred = np.array(standardised([*raw.values()], "none"))
            if centred.std() < TIED_BELOW:
                continue
            # With no 1e-6 here, parts that cancel leave nothing for a method to scale up again.
            values = centred / centred.std(ddof=1)
            for row, value in zip(raw, values.tolist(), strict=True):
                sums[row] += group[row].reward_weights[name] * value
        for row in rows:
            found[row] = replace(group[row], shaped_reward=round(sums[row], 9))
    return found


@dataclass(frozen=True)
class GroupRelative:
    """GRPO's advantage of the outcome reward, in the form that `PolicyGradient` takes."""

    std: Deviation = "sample"

    def __call__(self, batch: Batch) -> Tensor:
        return group_advantages(batch, [outcome_reward(t) for t in batch.trajectories], self.std)
