from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY
from reflectory.methods.baselines.grpo import Grpo
from reflectory.training.batch import Batch, logprobs_under, mean_within
from reflectory.training.losses.policy_gradient import PolicyGradient
from reflectory.training.losses.signals import Loss, Signal, Term
from reflectory.training.settings import UnitInterval


class Gspo(Grpo):
    """GRPO with one ratio for a whole reply, so that a reply is clipped whole or not at all."""

    paper: ClassVar[str] = "arXiv:2507.18071"

    name: str = "gspo"
    clip_low: UnitInterval = 3e-4
    clip_high: NonNegativeFloat = 4e-4

    def term(self, usual: PolicyGradient) -> Term:
        return SequenceRatios(usual)


@dataclass(frozen=True)
class SequenceRatios:
    usual: PolicyGradient

    def __call__(self, batch: Batch) -> Signal:
        signal = self.usual(batch)
        assert signal.rewards
        advantages, old = signal.rewards(), batch.sampler_logprobs

        def loss_at(log_ratios: Tensor) -> Loss:
            def loss(policy: Distribution, at: Tensor) -> Tensor:
                # The reply's ratio as its value and the token's as its gradient, since a chunk
                # holds only some of a reply.
                moving = policy.sampled - policy.sampled.detach()
                return self.usual.surrogate(log_ratios[at] + moving, advantages[at])

            return loss

        def renewed(rows: Sequence[int]) -> Loss:
            replies = [batch.trajectories[row] for row in sorted(rows)]
            now = logprobs_under(View(batch.step.policy, POLICY), batch.step, replies)
            in_update = torch.isin(batch.rows, batch.rows.new_tensor(rows))
            log_ratios = mean_within(batch.rows, old.masked_scatter(in_update, now) - old)
            self._log_clipping(batch, log_ratios.exp(), advantages * (in_update & signal.mask))
            return loss_at(log_ratios)

        return replace(
            signal, loss=loss_at(torch.zeros_like(old)), recompute_loss=renewed, clipped=None
        )

    def _log_clipping(self, batch: Batch, ratios: Tensor, advantages: Tensor) -> None:
        """Of the replies that have an advantage, the share that the clip leaves no gradient."""
        low, high = 1 - self.usual.clip_low, 1 + self.usual.clip_high
        is_clipped = torch.where(advantages > 0, ratios > high, ratios < low)
        by_reply = batch.mean_of_each(is_clipped.float(), advantages != 0)
        batch.step.log("clipped_share", *by_reply[~by_reply.isnan()].tolist())
