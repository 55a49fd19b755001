"""Stopping a run that has diverged, before anything from that step is saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch

from reflectory.engine import distributed
from reflectory.engine.model_input import ModelInput
from reflectory.engine.scorer import own_logprobs
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.training.batch import Batch, Step
from reflectory.training.learner import Learner
from reflectory.training.settings import is_last_step

# The stability check scores this many tokens before and after a step, from at most so many replies.
CHECKED_TOKENS, MOST_REPLIES = 64, 4
# A loss has exploded only if it rose by this many nats for each token, and by this factor.
LEAST_RISE, LEAST_FACTOR = 3.0, 3
MOST_GROWTH = 3  # the factor by which the weights' norm may grow in one update
# Losses in nats for each token, which are also watched for a rise that takes several steps.
CURVES, STEPS_IN_A_ROW = ("loss/likelihood", "loss/divergence"), 3
# AdamW moves a weight by about the learning rate. Below this, only the last step is checked.
GENTLE_RATE = 1e-4
Sample = list[tuple[ModelInput, Sequence[int]]]  # each sequence, with the positions to score


class Diverged(ReflectoryError):
    def __init__(self, step: Step, sign: str) -> None:
        super().__init__(
            f"Training diverged at step {step.number + 1}: {sign}. Nothing from that step was "
            f"saved. The likely fix is a learning_rate well below {step.training.learning_rate:g}, "
            "or more warmup_steps."
        )


@contextmanager
def checking_stability(learner: Learner, step: Step, batch: Batch) -> Iterator[None]:
    """Around a step's updates."""
    training, updates = step.training, step.training.updates_per_step
    weight_change = training.learning_rate * updates * (1 + training.weight_decay)
    if weight_change < GENTLE_RATE and not is_last_step(training, step.number):
        yield
        return
    sample = _sample(batch.trajectories)
    loss, norm = _loss_and_norm(learner, step, sample)
    yield
    new_loss, new_norm = _loss_and_norm(learner, step, sample)
    if not math.isfinite(new_norm) or new_norm > MOST_GROWTH * updates * max(norm, 1):
        raise Diverged(step, f"the norm of the weights went from {norm:.3g} to {new_norm:.3g}")
    if _has_exploded(step, loss, new_loss):
        rise = f"from {loss:.3g} to {new_loss:.3g}"
        raise Diverged(step, f"the cross-entropy of the step's own replies went {rise}")


def require_steady_loss(step: Step, earlier: Sequence[Mapping[str, float]]) -> None:
    """`earlier` holds the metrics of the phase's steps before this one."""
    recent = [*earlier[1 - STEPS_IN_A_ROW :], step.metrics()]
    for name in CURVES:
        # A term that had no tokens at a step is 0 there.
        if lowest := min(row.get(name, 0) for row in recent):
            first = next(row[name] for row in chain(earlier, recent) if row.get(name))
            if _has_exploded(step, first, lowest):
                raise Diverged(step, f"{name} has risen from {first:.3g} to over {lowest:.3g}")


def _has_exploded(step: Step, before: float, after: float) -> bool:
    """A model that knows little has a high loss that swings widely, so the factor counts too."""
    blind_guess = math.log(step.policy.chat.vocabulary_size)
    limit = max(before + max(blind_guess / 2, LEAST_RISE), LEAST_FACTOR * before)
    return not after <= limit  # NaN too


def _sample(trajectories: Sequence[Trajectory]) -> Sample:
    """The first trained tokens of one reply, and of a few more only if that is short.

    Each further reply costs a forward pass over its prompt.
    """
    sample, wanted = Sample(), CHECKED_TOKENS
    for trajectory in trajectories[:: math.ceil(len(trajectories) / MOST_REPLIES)]:
        if positions := trajectory.trained_positions[:wanted]:
            sample.append((trajectory.model_input.prefix(positions[-1] + 1), positions))
            wanted -= len(positions)
    return sample


@torch.no_grad()
def _loss_and_norm(learner: Learner, step: Step, sample: Sample) -> tuple[float, float]:
    """The sample's cross-entropy, and the weights' norm. All processes get the first one's."""
    logprobs = [*chain(*own_logprobs(step.policy, sample, 1, step.training.micro_batch_tokens))]
    loss = -sum(logprobs) / max(len(logprobs), 1)
    return distributed.all_gather_object((loss, learner.weight_norm()))[0]
