"""How token losses add up: a weight for each position, and one denominator for the update."""

from collections.abc import Callable

import torch
from torch import Tensor

# (mask, trajectory of each position) -> (weights, denominator)
Aggregation = Callable[[Tensor, Tensor], tuple[Tensor, float]]


def token_mean(mask: Tensor, rows: Tensor) -> tuple[Tensor, float]:
    return mask.float(), float(mask.sum())


def sequence_mean(mask: Tensor, rows: Tensor) -> tuple[Tensor, float]:
    lengths = torch.bincount(rows[mask], minlength=int(rows.max()) + 1)
    return mask / lengths[rows].clamp(min=1), float(lengths.count_nonzero())


AGGREGATIONS: dict[str, Aggregation] = {"token_mean": token_mean, "sequence_mean": sequence_mean}
