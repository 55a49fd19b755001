"""GSPO: group sequence policy optimisation (arXiv:2507.18071).

    A    = GRPO's advantage                                             `group_advantages`
    s    = exp(mean over the reply's tokens of ln p(y) - ln p_old(y))   `sequence_log_ratios`
    loss = mean over replies of                                         `sequence_loss`
           -min(s * A, clip(s, 1 - clip_low, 1 + clip_high) * A)

y is a sampled token, p the policy, and p_old the policy when it sampled. In a step's first update,
s is exactly 1. Before each later one, `Gspo.recompute_loss` finds it in a pass without gradients.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import POLICY
from reflectory.methods.baselines.grpo import Grpo
from reflectory.training.batch import Batch, logprobs_under, mean_within
from reflectory.training.losses.policy_gradient import clipped_loss, is_clipped
from reflectory.training.losses.signals import ClippedLoss, Loss, Signal
from reflectory.training.settings import UnitInterval


class Gspo(Grpo):
    """GSPO is GRPO with one ratio for a whole reply, which is clipped whole or not at all."""

    paper: ClassVar[str] = "arXiv:2507.18071"

    name: str = "gspo"
    clip_low: UnitInterval = 3e-4
    clip_high: NonNegativeFloat = 4e-4

    def loss_term(self, batch: Batch, advantages: Tensor) -> Signal:
        return replace(
            super().loss_term(batch, advantages),
            loss=self._loss(torch.zeros_like(batch.sampler_logprobs), advantages),
            recompute_loss=partial(self.recompute_loss, batch, advantages),
        )

    def recompute_loss(self, batch: Batch, advantages: Tensor, rows: Sequence[int]) -> Loss:
        replies, old = [batch.trajectories[row] for row in sorted(rows)], batch.sampler_logprobs
        now = logprobs_under(View(batch.step.policy, POLICY), batch.step, replies)
        in_update = torch.isin(batch.rows, batch.rows.new_tensor(rows))
        log_ratios = sequence_log_ratios(old.masked_scatter(in_update, now), old, batch.rows)
        return self._loss(log_ratios, advantages)

    def _loss(self, log_ratios: Tensor, advantages: Tensor) -> Loss:
        clip = self.clip_low, self.clip_high
        return ClippedLoss(
            lambda policy, at: sequence_loss(policy.sampled, log_ratios[at], advantages[at], *clip),
            lambda _, at: is_clipped(log_ratios[at], advantages[at], *clip),
        )


def sequence_log_ratios(logprobs: Tensor, old_logprobs: Tensor, rows: Tensor) -> Tensor:
    """[positions]: ln s of the reply that each position belongs to, as `rows` says."""
    return mean_within(rows, logprobs - old_logprobs)


def sequence_loss(
    logprobs: Tensor, log_ratios: Tensor, advantages: Tensor, low: float, high: float
) -> Tensor:
    """[positions]: the clipped loss, with the reply's ratio as value and the token's gradient.

    The two are separate because a chunk of positions may hold only a part of a reply.
    """
    return clipped_loss(log_ratios + (logprobs - logprobs.detach()), advantages, low, high)
