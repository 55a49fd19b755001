import math
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import POLICY
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.losses.policy_gradient import UNCLIPPED
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval


class Reopold(Attachment):
    """First drop the worst token rewards; later floor them, and train only where unsure."""

    paper: ClassVar[str] = "arXiv:2603.11137"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | UNCLIPPED
    needs: ClassVar[tuple[Hook, ...]] = (Hook.WRITTEN_REWARDS,)

    name: str = "reopold"
    floor_mix: float = Field(default=0.3, gt=0, lt=1)
    """The paper's lambda, which sets the floor."""
    kept_share: float = Field(default=0.2, gt=0, le=1)
    """The share of positions that train in the later part: the paper's beta."""
    transition_at: UnitInterval = 1 / 3
    """The share of the steps after which only the most uncertain positions train."""

    @property
    def floor(self) -> float:
        return math.log(self.floor_mix) / (1 - self.floor_mix)

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, shapers=(*host.shapers, self.relax))

    def relax(self, batch: Batch, rewards: TokenRewards) -> TokenRewards:
        is_early = batch.step.number < self.transition_at * batch.step.training.steps
        kept = rewards.values >= self.floor if is_early else self._unsure(batch, rewards.mask)
        batch.step.log("kept_token_share", (kept & rewards.mask).float().mean().item())
        return TokenRewards(rewards.values.clamp(min=self.floor), kept & rewards.mask)

    def _unsure(self, batch: Batch, among: Tensor) -> Tensor:
        if not among.any():
            return among
        own = batch.scores(View(batch.step.policy, POLICY))
        [entropies] = batch.share.map(lambda at: [own.at(at).entropy()], own.vocabulary_size)
        count = math.ceil(self.kept_share * int(among.sum()) - 1e-9)
        return entropies >= entropies[among].topk(max(count, 1)).values[-1]
