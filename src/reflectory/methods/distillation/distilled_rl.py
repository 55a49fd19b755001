import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.methods.baselines.grpo import Grpo
from reflectory.settings import ScorerName
from reflectory.training.batch import Batch, mean_within
from reflectory.training.losses.advantages import Advantage
from reflectory.training.losses.distillation import (
    TeacherLogRatio,
    WithTeacherMetrics,
    always,
    target_of,
)
from reflectory.training.objective import Objective, Setup


class DistilledRl(Grpo):
    """GRPO, with a good reply's credit moved to the tokens that a teacher prefers."""

    paper: ClassVar[str] = "arXiv:2607.17247"

    name: str = "distilled_rl"
    teacher: ScorerName
    """The model whose preferences weigh the tokens."""
    ratio_limit: float = Field(default=3.0, ge=1)
    """The factor to which a token's weight is clipped: the paper's E."""

    def objective(self, setup: Setup) -> Objective:
        teacher_of = always(View(setup.resources.model(self.teacher)))
        weighed = Redistributed(
            self.advantage(setup), TeacherLogRatio(teacher_of), self.ratio_limit
        )
        policy, *others = (host := self.objective_with(setup, weighed)).terms
        return replace(host, terms=(WithTeacherMetrics(policy, target_of(teacher_of)), *others))


@dataclass(frozen=True)
class Redistributed:
    base: Advantage
    log_ratios: Advantage
    limit: float

    def __call__(self, batch: Batch) -> Tensor:
        advantages, bound = self.base(batch), math.log(self.limit)
        clipped = self.log_ratios(batch).clamp(-bound, bound)
        weights = (clipped - mean_within(batch.rows, clipped)).exp()
        return torch.where(advantages > 0, weights * advantages, advantages)
