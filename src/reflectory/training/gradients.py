"""From lessons to gradients, in memory that does not grow with the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reflectory.engine import team
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.scorer import Distribution, Reading, micro_batches, read
from reflectory.engine.shares import chunks
from reflectory.training.learner import Learner
from reflectory.training.signals import Lesson, Signal
from reflectory.training.warning_signs import WarningSigns


def accumulate_gradients(learner: Learner, lessons: Sequence[Lesson]) -> dict[str, float]:
    """Add their gradient. Returns the loss, and the first lesson's terms and warning signs."""
    passes = [_Pass(learner.model, lesson) for lesson in lessons]
    with learner.accumulating(sum(len(one.pieces) for one in passes)), team.apart():
        for one in passes:
            one.run()
    found = [one.values() for one in passes]
    pairs = zip(lessons, found, strict=True)
    return found[0] | {"loss": sum(lesson.weight * values["loss"] for lesson, values in pairs)}


def gradient_of(learner: Learner, lessons: Sequence[Lesson]) -> Tensor:
    accumulate_gradients(learner, lessons)
    return learner.take_gradient()


class _Pass:
    """This process's work on one lesson."""

    def __init__(self, model: LanguageModel, lesson: Lesson) -> None:
        self.model, self.lesson, batch = model, lesson, lesson.batch
        in_update = torch.isin(batch.rows, batch.rows.new_tensor(lesson.rows))
        # Denominators are fixed here, for the whole update, so neither micro-batches nor the
        # number of processes can change it.
        self.terms = [(signal, self._weights(signal, in_update)) for signal in lesson.signals]
        has_signal = torch.zeros_like(in_update)
        for signal, weights in self.terms:
            has_signal |= (weights != 0) & (signal.weight != 0)
        needed = set(batch.rows[has_signal].unique().tolist())
        TOKENS_SPENT["trained"] += sum(len(batch.trajectories[r].trained_positions) for r in needed)

        self.rows = [row for row in batch.share.rows if row in needed]
        self.readings = [Reading.as_written(batch.trajectories[row]) for row in self.rows]
        self.pieces = micro_batches(model, self.readings, batch.step.training.micro_batch_tokens)
        self.totals = torch.zeros(len(self.terms), device=model.device)
        self.signs = WarningSigns(lesson)

    def run(self) -> None:
        rows = self.lesson.batch.rows
        positions_of_row = torch.arange(len(rows)).split(rows.bincount().tolist())
        for chosen in self.pieces:
            positions = torch.cat([positions_of_row[self.rows[index]] for index in chosen])
            features = read(self.model, [self.readings[index] for index in chosen])
            self._backward(positions.to(self.model.device), features)

    def values(self) -> dict[str, float]:
        values = list(zip(self.lesson.signals, team.add_up(self.totals).tolist(), strict=True))
        loss = sum(signal.weight * value for signal, value in values)
        terms = {f"loss/{signal.name}": value for signal, value in values}
        return {"loss": loss, **terms, **self.signs.means()}

    def _backward(self, positions: Tensor, features: Tensor) -> None:
        """The head runs and is differentiated chunk by chunk; the trunk then goes backward once."""
        batch, terms = self.lesson.batch, self.terms
        temperature = batch.step.training.temperature
        term_weights = self.totals.new_tensor([self.lesson.weight * s.weight for s, _ in terms])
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
        batch = self.lesson.batch
        limit = batch.step.training.max_new_tokens
        weights, denominator = signal.aggregation(signal.mask & in_update, batch.rows, limit)
        if signal.silent is not None:
            weights = weights * ~signal.silent
        return weights / max(denominator, 1)
