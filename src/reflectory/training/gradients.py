"""From loss_batches to gradients, in memory that does not grow with the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.distributed import chunks
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.scorer import Distribution, ForwardInput, forward_hidden, micro_batches
from reflectory.training.diagnostics import DistillationMetrics
from reflectory.training.learner import Learner
from reflectory.training.losses.signals import LossBatch, Signal


def accumulate_gradients(learner: Learner, loss_batches: Sequence[LossBatch]) -> dict[str, float]:
    """Add their gradient. Returns the loss, and the first loss_batch's terms and warning signs."""
    passes = [_Pass(learner.model, loss_batch) for loss_batch in loss_batches]
    with learner.accumulating(sum(len(one.pieces) for one in passes)), distributed.no_collectives():
        for one in passes:
            one.run()
    found = [one.values() for one in passes]
    pairs = zip(loss_batches, found, strict=True)
    return found[0] | {
        "loss": sum(loss_batch.weight * values["loss"] for loss_batch, values in pairs)
    }


def gradient_of(learner: Learner, loss_batches: Sequence[LossBatch]) -> Tensor:
    accumulate_gradients(learner, loss_batches)
    return learner.take_gradient()


class _Pass:
    """This process's work on one loss_batch."""

    def __init__(self, model: LanguageModel, loss_batch: LossBatch) -> None:
        self.model, self.loss_batch, batch = model, loss_batch, loss_batch.batch
        in_update = torch.isin(batch.rows, batch.rows.new_tensor(loss_batch.rows))
        # Denominators are fixed here, for the whole update, so neither micro-batches nor the
        # number of processes can change it.
        self.terms = [(signal, self._weights(signal, in_update)) for signal in loss_batch.signals]
        has_signal = torch.zeros_like(in_update)
        for signal, weights in self.terms:
            has_signal |= (weights != 0) & (signal.weight != 0)
        needed = set(batch.rows[has_signal].unique().tolist())
        TOKENS_SPENT["trained"] += sum(len(batch.trajectories[r].trained_positions) for r in needed)

        self.rows = [row for row in batch.share.rows if row in needed]
        self.readings = [ForwardInput.as_written(batch.trajectories[row]) for row in self.rows]
        self.pieces = micro_batches(model, self.readings, batch.step.training.micro_batch_tokens)
        self.totals = torch.zeros(len(self.terms), device=model.device)
        self.signs = DistillationMetrics(loss_batch)

    def run(self) -> None:
        rows = self.loss_batch.batch.rows
        positions_of_row = torch.arange(len(rows)).split(rows.bincount().tolist())
        for chosen in self.pieces:
            positions = torch.cat([positions_of_row[self.rows[index]] for index in chosen])
            features = forward_hidden(self.model, [self.readings[index] for index in chosen])
            self._backward(positions.to(self.model.device), features)

    def values(self) -> dict[str, float]:
        values = list(
            zip(self.loss_batch.signals, distributed.all_reduce(self.totals).tolist(), strict=True)
        )
        loss = sum(signal.weight * value for signal, value in values)
        terms = {f"loss/{signal.name}": value for signal, value in values}
        return {"loss": loss, **terms, **self.signs.means()}

    def _backward(self, positions: Tensor, features: Tensor) -> None:
        """The head runs and is differentiated chunk by chunk; the trunk then goes backward once."""
        batch, terms = self.loss_batch.batch, self.terms
        temperature = batch.step.training.temperature
        term_weights = self.totals.new_tensor([self.loss_batch.weight * s.weight for s, _ in terms])
        feature_gradients = torch.empty_like(features)
        for chunk in chunks(positions, self.model.chat.vocabulary_size):
            at, leaf = positions[chunk], features[chunk].detach().requires_grad_()
            logits = self.model.logits(leaf)
            if temperature != 1:
                logits = logits / temperature
            predicted = Distribution(logits.log_softmax(-1), batch.tokens[at])
            sums = torch.stack([s.loss(predicted, at) @ weights[at] for s, weights in terms])
            (sums @ term_weights).backward()
            self.totals += sums.detach()
            self.signs.look_at(predicted, at)
            assert leaf.grad is not None
            feature_gradients[chunk] = leaf.grad
        if features.requires_grad:  # not when only the head is trained
            features.backward(feature_gradients)

    def _weights(self, signal: Signal, in_update: Tensor) -> Tensor:
        """Of each position."""
        batch = self.loss_batch.batch
        limit = batch.step.training.max_new_tokens
        weights, denominator = signal.aggregation(signal.mask & in_update, batch.rows, limit)
        if signal.zero_gradient is not None:
            weights = weights * ~signal.zero_gradient
        return weights / max(denominator, 1)
