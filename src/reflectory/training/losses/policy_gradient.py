"""Losses on the sampled token: PPO's clipped objective, the likelihood and the k3 estimator."""

from dataclasses import dataclass

import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import Advantage
from reflectory.training.losses.signals import Aggregation, ClippedLoss, Signal, token_mean

# exp(20) is far inside float32's range, so neither a value nor its gradient overflows.
MAX_LOG_RATIO = 20.0
# A ratio lies between exp(-20) and exp(20), so it never reaches these bounds.
UNCLIPPED = {"clip_low": 1.0, "clip_high": 1e9}


def clipped_loss(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's loss: -min(rho * A, clip(rho, 1 - low, 1 + high) * A). All shapes are the same."""
    ratios = bounded_ratio(log_ratios)
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def is_clipped(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """True where the clip leaves `clipped_loss` without a gradient."""
    ratios = bounded_ratio(log_ratios)
    return ((advantages > 0) & (ratios > 1 + high)) | ((advantages < 0) & (ratios < 1 - low))


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def k3(policy: Tensor, reference: Tensor) -> Tensor:
    """Estimate KL(policy || reference) from the log-probabilities of the sampled tokens."""
    gap = (reference - policy).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)  # [positions]
    return gap.exp() - gap - 1


def likelihood(batch: Batch) -> Signal:
    """The cross-entropy -ln p(y) of the batch's tokens, as a mean over tokens."""
    return Signal("likelihood", lambda policy, _: -policy.sampled, batch.mask)


def policy_gradient_term(
    batch: Batch,
    advantages: Tensor,  # [positions]
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    aggregation: Aggregation = token_mean,
    from_grader: bool = True,
) -> Signal:
    """PPO's clipped objective, with ratios to the probabilities that the sampler used.

    Advantages that come from a teacher rather than a grader first pass through the shapers.
    """
    mask, old = batch.mask, batch.sampler_logprobs  # [positions]
    if not from_grader:
        shaped = batch.shaped(advantages)
        advantages, mask = shaped.values, shaped.mask

    def loss(policy: Distribution, at: Tensor) -> Tensor:
        return clipped_loss(policy.sampled - old[at], advantages[at], clip_low, clip_high)

    def clipped(policy: Distribution, at: Tensor) -> Tensor:
        return is_clipped(policy.sampled - old[at], advantages[at], clip_low, clip_high)

    return Signal(
        "policy",
        ClippedLoss(loss, clipped),
        mask,
        aggregation,
        zero_gradient=advantages == 0,
        rewards=lambda: advantages,
        from_grader=from_grader,
    )


@dataclass(frozen=True)
class PolicyGradient:
    """The loss term of PPO's clipped objective, for a function that gives a batch's advantages."""

    advantage: Advantage
    clip_low: float = 0.2
    clip_high: float = 0.2
    aggregation: Aggregation = token_mean
    from_grader: bool = True

    def __call__(self, batch: Batch) -> Signal:
        settings = self.clip_low, self.clip_high, self.aggregation, self.from_grader
        return policy_gradient_term(batch, self.advantage(batch), *settings)
