"""Loss terms that are bound to a batch, and the ways to average their tokens' losses."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.training.batch import Batch

# (mask, trajectory of each position, max_new_tokens) -> (weights, denominator). The tensors are
# [positions], and a term's value is sum(weights * token losses) / denominator.
Aggregation = Callable[[Tensor, Tensor, int], tuple[Tensor, float]]
AggregationName = Literal["token_mean", "sequence_mean", "fixed_length"]


def token_mean(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    return mask.float(), float(mask.sum())


def sequence_mean(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    """The mean over each reply's tokens, and then over the replies."""
    lengths = torch.bincount(rows[mask], minlength=int(rows.max()) + 1)
    return mask / lengths[rows].clamp(min=1), float(lengths.count_nonzero())


def sequence_sum(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    """The sum over each reply's tokens, and then the mean over the replies."""
    return mask.float(), len(rows[mask].unique())


def fixed_length(mask: Tensor, rows: Tensor, limit: int) -> tuple[Tensor, float]:
    """Divide by the length limit, so that a reply's own length changes no token's weight."""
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
class ClippedLoss:
    """A loss with a clip. It also says where the clip takes the gradient away."""

    loss: Loss
    clipped: Loss  # for each position: true or false, or the clipped share of its candidates

    def __call__(self, policy: Distribution, at: Tensor) -> Tensor:
        return self.loss(policy, at)


@dataclass(frozen=True)
class Signal:
    """One loss term, bound to a batch.

    The step calls `loss(policy, at)` on one chunk of positions at a time, so that the logits of
    the whole batch are never in memory. `at` holds the chunk's indices into the batch's tensors.
    """

    name: str  # the term is logged as loss/NAME
    loss: Loss
    mask: Tensor  # [positions]: those that count, in the sum and in its denominator
    aggregation: Aggregation = token_mean
    weight: float = 1.0
    _: KW_ONLY
    # [positions]: those known to have no gradient. They still count, but need not be computed.
    zero_gradient: Tensor | None = None
    # [positions]: each token's reward, which is above 0 if the token is to become likelier. Only
    # the probes and the report read it.
    rewards: Callable[[], Tensor] | None = None
    from_grader: bool = False  # if so, the probes need not check that right answers earn more
    # The distillation target, for the teacher's metrics, and the model that its reward is taken
    # against if that is not the policy.
    teacher: Lookup | None = None
    baseline: Lookup | None = None
    # For a loss that depends on whole replies: some trajectories -> their loss after an update.
    recompute_loss: Callable[[Sequence[int]], Loss] | None = None

    @property
    def clipped(self) -> Loss | None:
        """The source of `clipped_share`. It belongs to the loss, so a new loss replaces it too."""
        return self.loss.clipped if isinstance(self.loss, ClippedLoss) else None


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
        """The groups that one of a step's updates trains on."""
        groups = np.array_split(range(len(self.batch.groups)), updates)[update]
        rows = [row for group in groups for row in self.batch.groups[group]]
        signals = [
            replace(s, loss=s.recompute_loss(rows)) if s.recompute_loss and update and rows else s
            for s in self.signals
        ]
        return replace(self, signals=signals, rows=rows)
