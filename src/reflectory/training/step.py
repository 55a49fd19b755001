"""One step of training, whatever the method. Start reading at `take_step`."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.distributed import chunks
from reflectory.engine.forward import ForwardInput, flops_of, forward_hidden, micro_batches
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import Distribution
from reflectory.engine.spending import Size, spend
from reflectory.training.batch import Batch, Step
from reflectory.training.diagnostics import UpdateMetrics, log_update, watching_updates
from reflectory.training.learner import Learner
from reflectory.training.losses.signals import LossBatch, Signal
from reflectory.training.objective import Objective


def take_step(objective: Objective, step: Step, learner: Learner) -> None:
    """Choose prompts, generate, reward, score views, compute advantages, take the loss, update."""
    learning_rate = step.training.learning_rate_at(step.number)
    step.log("learning_rate", learning_rate)

    if objective.source or objective.plan:
        # A few methods have their own way to the loss: sft reads solutions, dapo samples again.
        loss_batches = objective.loss_batches(step, partial(gradient_of, learner))
    else:  # `one_batch` takes the same way, for such methods to build on
        rollouts = objective.rollouts_at(step)
        requests = rollouts.choose_prompts()  # one request for each reply to be sampled
        trajectories = rollouts.generate(requests)
        trajectories = rollouts.reward(trajectories)
        trajectories = objective.review(step, trajectories)  # hindsight, if the method has any
        if not trajectories:
            return
        batch = Batch(step, trajectories, objective.shapers)  # tensors of [trained positions]
        # Each term scores the views that it needs, and computes its advantages or its target.
        signals = [term(batch) for term in objective.terms]
        loss_batches = [LossBatch(batch, signals, range(len(trajectories)))]
    if not loss_batches:
        return

    updates = min(step.training.updates_per_step, len(loss_batches[0].batch.groups))
    with watching_updates(learner, step, loss_batches[0]):
        for update in range(updates):
            minibatch = [loss_batch.minibatch(update, updates) for loss_batch in loss_batches]
            metrics = accumulate_gradients(learner, minibatch)  # the loss, and its backward pass
            metrics["grad_norm"] = learner.clip_gradients(step.training.max_grad_norm)
            log_update(step, metrics)
            learner.update(learning_rate)


def accumulate_gradients(learner: Learner, loss_batches: Sequence[LossBatch]) -> dict[str, float]:
    """Add the gradient of the loss to the weights' `grad`, and return the loss with its metrics.

    Memory does not grow with the batch, because it goes through the model in micro-batches.
    """
    passes = [_ForwardBackward(learner.model, loss_batch) for loss_batch in loss_batches]
    budget = loss_batches[0].batch.step.training.micro_batch_tokens

    def run(tokens: int) -> None:
        for each in passes:
            each.run(tokens)

    micro_batch_count = sum(len(each.micro_batches(budget)) for each in passes)
    with learner.accumulating(micro_batch_count), distributed.no_collectives():
        learner.within_memory(budget, run)
    metrics = [each.metrics() for each in passes]
    # The loss is that of all the loss batches. The other metrics are those of the first.
    loss = sum(b.weight * m["loss"] for b, m in zip(loss_batches, metrics, strict=True))
    return metrics[0] | {"loss": loss}


def gradient_of(learner: Learner, loss_batches: Sequence[LossBatch]) -> Tensor:
    """[parameters]: the gradient as one vector, for a method to look at. It is not applied."""
    accumulate_gradients(learner, loss_batches)
    return learner.take_gradient()


class _ForwardBackward:
    """This process's work on one loss batch."""

    def __init__(self, model: LanguageModel, loss_batch: LossBatch) -> None:
        self.model, self.loss_batch, batch = model, loss_batch, loss_batch.batch
        self.in_update = in_update = torch.isin(batch.rows, batch.rows.new_tensor(loss_batch.rows))
        # Denominators are fixed here, for the whole update, so neither micro-batches nor the
        # number of processes can change it.
        self.terms = [(signal, self._weights(signal, in_update)) for signal in loss_batch.signals]
        # A trajectory in which no position has a gradient needs no forward pass.
        has_signal = torch.zeros_like(in_update)
        for signal, weights in self.terms:
            has_signal |= (weights != 0) & (signal.weight != 0)
        needed = set(batch.rows[has_signal].unique().tolist())
        inputs = {row: ForwardInput.as_written(batch.trajectories[row]) for row in needed}
        trained = sum(len(one.logit_positions) for one in inputs.values())
        size = Size.of(batch.step.policy, training=True)
        spend("trained", trained, flops_of(size, [*inputs.values()]))

        self.rows = [row for row in batch.share.rows if row in needed]
        self.inputs = [inputs[row] for row in self.rows]
        self.micro_batches = cache(partial(micro_batches, model, self.inputs))  # by their size

    def run(self, tokens: int) -> None:
        self.totals = torch.zeros(len(self.terms), device=self.model.device)
        self.update_metrics = UpdateMetrics(self.loss_batch, self.in_update)
        rows = self.loss_batch.batch.rows
        positions_of_row = torch.arange(len(rows)).split(rows.bincount().tolist())
        for chosen in self.micro_batches(tokens):
            positions = torch.cat([positions_of_row[self.rows[index]] for index in chosen])
            inputs = [self.inputs[index] for index in chosen]
            with self.model.path_for([one.input for one in inputs]):
                self._backward(positions.to(self.model.device), forward_hidden(self.model, inputs))

    def metrics(self) -> dict[str, float]:
        totals = distributed.all_reduce(self.totals).tolist()
        values = list(zip(self.loss_batch.signals, totals, strict=True))
        loss = sum(signal.weight * value for signal, value in values)
        terms = {f"loss/{signal.name}": value for signal, value in values}
        return {"loss": loss, **terms, **self.update_metrics.means()}

    def _backward(self, positions: Tensor, hidden: Tensor) -> None:
        """The head runs and is differentiated chunk by chunk; the trunk then goes backward once."""
        batch, terms = self.loss_batch.batch, self.terms
        temperature = batch.step.training.temperature
        term_weights = self.totals.new_tensor([self.loss_batch.weight * s.weight for s, _ in terms])
        hidden_gradients = torch.empty_like(hidden)
        for chunk in chunks(positions, self.model.chat.vocabulary_size):
            at = positions[chunk]  # [chunk]: indices into the batch's tensors
            detached = hidden[chunk].detach().requires_grad_()  # [chunk, hidden size]
            logits = self.model.logits(detached)  # [chunk, vocabulary]
            if temperature != 1:
                logits = logits / temperature
            predicted = Distribution(logits.log_softmax(-1), batch.tokens[at])
            sums = torch.stack([s.loss(predicted, at) @ weights[at] for s, weights in terms])
            (sums @ term_weights).backward()
            self.totals += sums.detach()
            self.update_metrics.observe(predicted, at)
            assert detached.grad is not None
            hidden_gradients[chunk] = detached.grad
            del logits, predicted  # or the next chunk's would come on top
        if hidden.requires_grad:  # not when only the head is trained
            hidden.backward(hidden_gradients)

    def _weights(self, signal: Signal, in_update: Tensor) -> Tensor:
        """[positions]: the weight of each position's loss in this update."""
        batch = self.loss_batch.batch
        limit = batch.step.training.max_new_tokens
        weights, denominator = signal.aggregation(signal.mask & in_update, batch.rows, limit)
        if signal.zero_gradient is not None:
            weights = weights * ~signal.zero_gradient
        return weights * batch.importance / max(denominator, 1)
