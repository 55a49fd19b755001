"""How token losses add up: a weight for each position, and one denominator for the update."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

# (mask, trajectory of each position, max_new_tokens) -> (weights, denominator)
Aggregation = Callable[[Tensor, Tensor, int], tuple[Tensor, float]]
AggregationName = Literal["token_mean", "sequence_mean", "fixed_length"]


def token_mean(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    return mask.float(), float(mask.sum())


def sequence_mean(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    lengths = torch.bincount(rows[mask], minlength=int(rows.max()) + 1)
    return mask / lengths[rows].clamp(min=1), float(lengths.count_nonzero())


def sequence_sum(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    return mask.float(), len(rows[mask].unique())


def fixed_length(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    """As if every reply had the greatest length, so that its own changes no token's weight."""
    return mask.float(), len(rows[mask].unique()) * limit


AGGREGATIONS: dict[AggregationName, Aggregation] = {
    "token_mean": token_mean,
    "sequence_mean": sequence_mean,
    "fixed_length": fixed_length,
}
