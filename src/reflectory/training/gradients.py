"""From a batch's signals to gradients, in memory that does not grow with the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reflectory.engine.model import TOKENS_SPENT
from reflectory.engine.scorer import Distribution, Reading, chunks, read_in_micro_batches
from reflectory.training.batch import Batch
from reflectory.training.objective import Signal


def accumulate_gradients(
    batch: Batch, signals: Sequence[Signal], rows: Sequence[int]
) -> dict[str, float]:
    """Add the gradient of the loss on these trajectories, and return each term's value."""
    in_update = torch.isin(batch.rows, batch.rows.new_tensor(rows))
    # Denominators are fixed here, for the whole update, so micro-batches cannot change it.
    shares = [_share_of_each_position(signal, in_update, batch.rows) for signal in signals]
    has_signal = torch.zeros_like(in_update)
    for signal, share in zip(signals, shares, strict=True):
        has_signal |= (share != 0) & (signal.weight != 0)
    needed: list[int] = batch.rows[has_signal].unique().tolist()

    policy, training = batch.step.policy, batch.step.training
    positions_of_row = torch.arange(len(batch.rows)).split(batch.rows.bincount().tolist())
    readings = [Reading.as_written(batch.trajectories[row]) for row in needed]
    totals = torch.zeros(len(signals), device=policy.device)
    weights = totals.new_tensor([signal.weight for signal in signals])
    for chosen, features in read_in_micro_batches(policy, readings, training.micro_batch_tokens):
        positions = torch.cat([positions_of_row[needed[i]] for i in chosen]).to(policy.device)
        # The head runs and is differentiated chunk by chunk; the trunk then goes backward once.
        feature_gradients = []
        for chunk in chunks(len(positions), policy.chat.vocabulary_size):
            at, leaf = positions[chunk], features[chunk].detach().requires_grad_()
            logits = policy.logits(leaf)
            if training.temperature != 1:
                logits = logits / training.temperature
            predicted = Distribution(logits.log_softmax(-1), batch.tokens[at])
            terms = zip(signals, shares, strict=True)
            sums = torch.stack([term.loss(predicted, at) @ share[at] for term, share in terms])
            (sums @ weights).backward()
            totals += sums.detach()
            assert leaf.grad is not None
            feature_gradients.append(leaf.grad)
        if features.requires_grad:  # not when only the head is trained
            features.backward(torch.cat(feature_gradients))
        TOKENS_SPENT["trained"] += len(positions)

    values = {f"loss/{s.name}": value for s, value in zip(signals, totals.tolist(), strict=True)}
    return {"loss": float(totals @ weights), **values}


def _share_of_each_position(signal: Signal, in_update: Tensor, rows: Tensor) -> Tensor:
    weights, denominator = signal.aggregation(signal.mask & in_update, rows)
    if signal.silent is not None:
        weights = weights * ~signal.silent
    return weights / max(denominator, 1)
