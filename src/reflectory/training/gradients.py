"""From a batch's signals to gradients, in memory that does not grow with the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reflectory.engine import team
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.scorer import Distribution, Reading, micro_batches, read
from reflectory.engine.shares import chunks
from reflectory.training.batch import Batch
from reflectory.training.learner import Learner
from reflectory.training.objective import Signal


def accumulate_gradients(
    learner: Learner, batch: Batch, signals: Sequence[Signal], rows: Sequence[int]
) -> dict[str, float]:
    """Add the gradient of the loss on these trajectories, and return each term's value."""
    in_update = torch.isin(batch.rows, batch.rows.new_tensor(rows))
    # Denominators are fixed here, for the whole update, so neither micro-batches nor the number
    # of processes can change it.
    terms = [
        (signal, _weight_of_each_position(signal, in_update, batch.rows)) for signal in signals
    ]
    has_signal = torch.zeros_like(in_update)
    for signal, weights in terms:
        has_signal |= (weights != 0) & (signal.weight != 0)
    needed = set(batch.rows[has_signal].unique().tolist())
    TOKENS_SPENT["trained"] += sum(len(batch.trajectories[row].trained_positions) for row in needed)

    model, own = learner.model, [row for row in batch.share.rows if row in needed]
    positions_of_row = torch.arange(len(batch.rows)).split(batch.rows.bincount().tolist())
    readings = [Reading.as_written(batch.trajectories[row]) for row in own]
    pieces = micro_batches(model, readings, batch.step.training.micro_batch_tokens)
    totals = torch.zeros(len(signals), device=model.device)
    with learner.accumulating(len(pieces)), team.apart():
        for chosen in pieces:
            positions = torch.cat([positions_of_row[own[i]] for i in chosen]).to(model.device)
            features = read(model, [readings[index] for index in chosen])
            totals += _backward(model, batch, terms, positions, features)

    values = list(zip(signals, team.add_up(totals).tolist(), strict=True))
    loss = sum(signal.weight * value for signal, value in values)
    return {"loss": loss, **{f"loss/{signal.name}": value for signal, value in values}}


def _backward(
    model: LanguageModel,
    batch: Batch,
    terms: Sequence[tuple[Signal, Tensor]],
    positions: Tensor,
    features: Tensor,
) -> Tensor:
    """The head runs and is differentiated chunk by chunk; the trunk then goes backward once."""
    temperature = batch.step.training.temperature
    term_weights = torch.tensor([float(signal.weight) for signal, _ in terms], device=model.device)
    totals, feature_gradients = torch.zeros_like(term_weights), torch.empty_like(features)
    for chunk in chunks(positions, model.chat.vocabulary_size):
        at, leaf = positions[chunk], features[chunk].detach().requires_grad_()
        logits = model.logits(leaf)
        if temperature != 1:
            logits = logits / temperature
        predicted = Distribution(logits.log_softmax(-1), batch.tokens[at])
        sums = torch.stack([signal.loss(predicted, at) @ weights[at] for signal, weights in terms])
        (sums @ term_weights).backward()
        totals += sums.detach()
        assert leaf.grad is not None
        feature_gradients[chunk] = leaf.grad
    if features.requires_grad:  # not when only the head is trained
        features.backward(feature_gradients)
    return totals


def _weight_of_each_position(signal: Signal, in_update: Tensor, rows: Tensor) -> Tensor:
    weights, denominator = signal.aggregation(signal.mask & in_update, rows)
    if signal.silent is not None:
        weights = weights * ~signal.silent
    return weights / max(denominator, 1)
