"""Loss terms that several methods share."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Author
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import Advantage
from reflectory.training.losses.signals import Aggregation, Loss, Signal, Term, token_mean

# exp(20) is far inside float32's range, so neither a value nor its gradient overflows.
MAX_LOG_RATIO = 20.0
# A ratio is bounded at exp(20), so it never reaches these.
UNCLIPPED = {"clip_low": 1.0, "clip_high": 1e9}


def likelihood(batch: Batch) -> Signal:
    return Signal("likelihood", lambda policy, _: -policy.sampled, batch.mask)


def clipped_loss(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    ratios = bounded_ratio(log_ratios)
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


@dataclass(frozen=True)
class PolicyGradient:
    """PPO's clipped objective, against the probabilities that the sampler used."""

    advantage: Advantage
    clip_low: float = 0.2
    clip_high: float = 0.2
    aggregation: Aggregation = token_mean
    from_grader: bool = True

    def __call__(self, batch: Batch) -> Signal:
        advantages, mask = self.advantage(batch), batch.mask
        if not self.from_grader:
            shaped = batch.shaped(advantages)
            advantages, mask = shaped.values, shaped.mask
        return Signal(
            "policy",
            self.loss(batch, advantages),
            mask,
            self.aggregation,
            zero_gradient=advantages == 0,
            rewards=lambda: advantages,
            from_grader=self.from_grader,
            clipped=partial(self.is_clipped, batch, advantages),
        )

    def loss(self, batch: Batch, advantages: Tensor) -> Loss:
        old = batch.sampler_logprobs
        return lambda policy, at: self.surrogate(policy.sampled - old[at], advantages[at])

    def is_clipped(
        self, batch: Batch, advantages: Tensor, policy: Distribution, at: Tensor
    ) -> Tensor:
        ratios = (policy.sampled - batch.sampler_logprobs[at]).exp()
        too_high = (advantages[at] > 0) & (ratios > 1 + self.clip_high)
        return too_high | ((advantages[at] < 0) & (ratios < 1 - self.clip_low))

    def surrogate(self, log_ratios: Tensor, advantages: Tensor) -> Tensor:
        return clipped_loss(log_ratios, advantages, self.clip_low, self.clip_high)


@dataclass(frozen=True)
class WrittenBy:
    """A term for one author's tokens alone."""

    author: Author
    term: Term

    def __call__(self, batch: Batch) -> Signal:
        signal = self.term(batch)
        return replace(signal, mask=signal.mask & batch.written_by(self.author))


@dataclass(frozen=True)
class SampledKl:
    """The k3 penalty for leaving a reference."""

    reference: View
    weight: float
    aggregation: Aggregation = token_mean

    def __call__(self, batch: Batch) -> Signal:
        reference = batch.scores(self.reference).sampled

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return k3(policy.sampled, reference[at])

        return Signal("kl", loss, batch.mask, self.aggregation, self.weight)


@dataclass(frozen=True)
class EntropyBonus:
    weight: float
    aggregation: Aggregation = token_mean

    def __call__(self, batch: Batch) -> Signal:
        def entropy(policy: Distribution, at: Tensor) -> Tensor:
            return policy.entropy()

        return Signal("entropy", entropy, batch.mask, self.aggregation, -self.weight)


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def k3(policy: Tensor, reference: Tensor) -> Tensor:
    """Estimates KL(policy || reference) from the log-probabilities of sampled tokens."""
    gap = (reference - policy).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return gap.exp() - gap - 1
