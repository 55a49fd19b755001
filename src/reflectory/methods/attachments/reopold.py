"""REOPOLD: relaxed on-policy distillation (arXiv:2603.11137).

    c    = ln(floor_mix) / (1 - floor_mix)                                `Reopold.floor`
    A    = max(r, c)                                                      `Reopold.relax`
    M    = [r >= c], until the share transition_at of the steps is done   `Reopold.relax`
    M    = [H(p_old) is in the batch's highest kept_share], after that    `Reopold.uncertain`
    loss = the host's loss with A in place of r, over the tokens in M     `Reopold.attach`

r is the host's token reward, which is ln q(y) - ln p_old(y) for the teacher q and the sampled token
y. p_old is the student when it sampled, H is the entropy, and M is a mask.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.losses.policy_gradient import UNCLIPPED
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval


class Reopold(Attachment):
    """REOPOLD drops very low token rewards, then floors them and trains on uncertain tokens."""

    paper: ClassVar[str] = "arXiv:2603.11137"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | UNCLIPPED
    needs: ClassVar[tuple[Hook, ...]] = (Hook.WRITTEN_REWARDS,)

    name: str = "reopold"
    floor_mix: float = Field(default=0.3, gt=0, lt=1)
    """The paper's lambda. The floor of the token rewards is ln(lambda) / (1 - lambda)."""
    kept_share: float = Field(default=0.2, gt=0, le=1)
    """The share of positions, those with the student's highest entropy, that are trained on after
    the transition. It is the paper's beta."""
    transition_at: UnitInterval = 1 / 3
    """The fraction of the training steps after which only the most uncertain positions are trained
    on."""

    @property
    def floor(self) -> float:
        return math.log(self.floor_mix) / (1 - self.floor_mix)

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, shapers=(*host.shapers, self.relax))

    def relax(self, batch: Batch, rewards: TokenRewards) -> TokenRewards:
        is_early = batch.step.number < self.transition_at * batch.step.training.steps
        kept = rewards.values >= self.floor if is_early else self.uncertain(batch, rewards.mask)
        batch.step.log("kept_token_share", (kept & rewards.mask).float().mean().item())
        return TokenRewards(rewards.values.clamp(min=self.floor), kept & rewards.mask)

    def uncertain(self, batch: Batch, among: Tensor) -> Tensor:
        """[positions]: the share `kept_share` of those in `among` that has the highest entropy."""
        if not among.any():
            return among
        entropies = batch.entropies()
        count = math.ceil(self.kept_share * int(among.sum()) - 1e-9)
        return entropies >= entropies[among].topk(max(count, 1)).values[-1]
