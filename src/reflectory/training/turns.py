"""A batch's positions, grouped by the turn that they belong to."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from reflectory.engine.scorer import Scores, View
from reflectory.engine.trajectory import POLICY, Trajectory
from reflectory.training.batch import Batch, Step


def turn_of_each_position(batch: Batch) -> Tensor:
    """[positions]: turns are numbered through the whole batch."""
    owners = [
        (row, t.turns[p]) for row, t in enumerate(batch.trajectories) for p in t.trained_positions
    ]
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
    return batch.rows.new_tensor([numbers[owner] for owner in owners])


def mean_within(labels: Tensor, values: Tensor, weights: Tensor | None = None) -> Tensor:
    """[positions]: the mean of the values that share each position's label."""
    weights = torch.ones_like(values) if weights is None else weights
    zeros = values.new_zeros(int(labels.max()) + 1)
    sums, counts = (zeros.index_add(0, labels, part) for part in (values * weights, weights))
    return (sums / counts)[labels]


def logprobs_under(view: View, step: Step, trajectories: Sequence[Trajectory]) -> Tensor:
    """[positions] of trajectories that are not the step's batch."""
    training = step.training
    return Scores(
        view, trajectories, step.policy, training.temperature, training.micro_batch_tokens
    ).sampled


def as_if_sampled(step: Step, others: Sequence[Trajectory]) -> list[Trajectory]:
    """Another writer's tokens, with the policy's probabilities for a ratio to be taken to."""
    if not others:
        return []
    lengths = [len(trajectory.trained_positions) for trajectory in others]
    scores = logprobs_under(View(step.policy, POLICY), step, others).split(lengths)
    return [_with_logprobs(t, own.tolist()) for t, own in zip(others, scores, strict=True)]


def _with_logprobs(trajectory: Trajectory, logprobs: list[float]) -> Trajectory:
    placed = dict(zip(trajectory.trained_positions, logprobs, strict=True))
    every = enumerate(trajectory.sampler_logprobs)
    return replace(trajectory, sampler_logprobs=tuple(placed.get(p, old) for p, old in every))
