"""A batch's positions, grouped by the turn that they belong to."""

import torch
from torch import Tensor

from reflectory.training.batch import Batch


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
