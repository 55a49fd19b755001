"""What the loop learns from: loss terms that are bound to a batch."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.training.batch import Batch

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


# The policy's distributions at some of the batch's positions -> a loss for each.
Loss = Callable[[Distribution, Tensor], Tensor]
# Some of the batch's positions -> another model's distributions there.
Lookup = Callable[[Tensor], Distribution]


@dataclass(frozen=True)
class Signal:
    """One loss term, bound to a batch."""

    name: str
    loss: Loss
    mask: Tensor  # positions that count, in the sum and in its denominator
    aggregation: Aggregation = token_mean
    weight: float = 1.0
    _: KW_ONLY
    # Positions known to have no gradient. They still count, but need not be computed.
    zero_gradient: Tensor | None = None
    # What each written token earns, above 0 if it is to become likelier. Only probes and the
    # report read it.
    rewards: Callable[[], Tensor] | None = None
    from_grader: bool = False  # then it goes without saying that right answers earn more
    # What is distilled, to be watched for warning signs, and what its reward is taken against
    # if that is not the policy.
    teacher: Lookup | None = None
    baseline: Lookup | None = None
    # The policy at some positions -> whether the clip takes each one's gradient away.
    clipped: Loss | None = None
    # Some trajectories -> the loss for them once the weights have changed, if that is another.
    recompute_loss: Callable[[Sequence[int]], Loss] | None = None


Term = Callable[[Batch], Signal]


@dataclass(frozen=True)
class LossBatch:
    """A batch's signals. One update may learn from several of these, each with its weight."""

    batch: Batch
    signals: Sequence[Signal]
    rows: Sequence[int]  # the trajectories that count
    weight: float = 1.0

    @classmethod
    def of(cls, batch: Batch, terms: Sequence[Term]) -> Self:
        return cls(batch, [term(batch) for term in terms], range(len(batch.trajectories)))

    def minibatch(self, update: int, updates: int) -> Self:
        """For one of a step's updates: its share of the groups."""
        groups = np.array_split(range(len(self.batch.groups)), updates)[update]
        rows = [row for group in groups for row in self.batch.groups[group]]
        signals = [
            replace(s, loss=s.recompute_loss(rows)) if s.recompute_loss and update and rows else s
            for s in self.signals
        ]
        return replace(self, signals=signals, rows=rows)
