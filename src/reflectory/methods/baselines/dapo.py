from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from reflectory.methods.base import Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.training.losses.advantages import OverlongPenalty, ShapedReward
from reflectory.training.losses.signals import AggregationName
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import DynamicSampling
from reflectory.training.settings import UnitInterval


class Dapo(Grpo):
    """GRPO with a higher upper clip, a token mean, no tied groups and a length penalty."""

    paper: ClassVar[str] = "arXiv:2503.14476"
    offers: ClassVar[frozenset[Hook]] = Grpo.offers - {Hook.GROUPS}

    name: str = "dapo"
    aggregation: AggregationName = "token_mean"
    clip_high: NonNegativeFloat = 0.28
    overlong_buffer: UnitInterval = 0.2
    """The last share of max_new_tokens, over which the penalty rises from 0 to 1."""
    max_rounds: PositiveInt = 4
    """Rounds of sampling after which a step trains on the untied groups that it has."""

    def reward(self) -> ShapedReward:
        return OverlongPenalty(self.overlong_buffer)

    def objective(self, setup: Setup) -> Objective:
        return replace(super().objective(setup), source=DynamicSampling(self.max_rounds))
