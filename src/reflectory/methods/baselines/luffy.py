from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.engine.trajectory import Author, Trajectory
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import DemonstrationsName, solved_problems
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.advantages import Deviation
from reflectory.training.losses.policy_gradient import UNCLIPPED, PolicyGradient
from reflectory.training.losses.signals import AggregationName, Signal, Term
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrated
from reflectory.training.settings import UnitInterval


class Luffy(Grpo):
    """An expert's right answer joins each group, and its unlikely tokens count the most."""

    paper: ClassVar[str] = "arXiv:2504.14945"

    name: str = "luffy"
    demonstrations: DemonstrationsName = None
    """The expert's `traces`. By default, the problems' solutions."""
    rollouts: PositiveInt = 7
    shaping: PositiveFloat = 0.1
    """The paper's gamma. The smaller it is, the more unlikely tokens count."""
    std: Deviation = "none"
    aggregation: AggregationName = "fixed_length"
    clip_low: UnitInterval = UNCLIPPED["clip_low"]
    clip_high: NonNegativeFloat = UNCLIPPED["clip_high"]
    entropy_bonus: NonNegativeFloat = 0.001

    def term(self, usual: PolicyGradient) -> Term:
        return ShapedOffPolicy(usual, self.shaping)

    def objective(self, setup: Setup) -> Objective:
        solutions = defaultdict(list)
        for solved in solved_problems(setup, self.demonstrations):
            solutions[solved.id].append(solved)
        return replace(super().objective(setup), reviews=(JoinExpert(solutions),))


@dataclass(frozen=True)
class JoinExpert:
    solutions: Mapping[str, Sequence[Problem]]  # by problem id

    def __call__(self, step: Step, sampled: list[Trajectory]) -> list[Trajectory]:
        experts, requests = [], {t.request.group: t.request for t in sampled}
        for group, request in requests.items():
            if known := self.solutions.get(request.problem.id):
                solved = known[int(step.random("expert", group).integers(len(known)))]
                experts.append(replace(demonstrated(step, request, solved), reward=1.0))
        step.log("groups_with_expert", len(experts) / len(requests))
        return [*sampled, *experts]


@dataclass(frozen=True)
class ShapedOffPolicy:
    usual: PolicyGradient
    shaping: float

    def __call__(self, batch: Batch) -> Signal:
        signal, is_experts = self.usual(batch), batch.written_by(Author.DEMONSTRATION)
        assert signal.rewards
        advantages, old = signal.rewards(), batch.sampler_logprobs.nan_to_num()

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            chances = policy.sampled.exp()
            shaped = -advantages[at] * chances / (chances + self.shaping)
            own = self.usual.surrogate(policy.sampled - old[at], advantages[at])
            return torch.where(is_experts[at], shaped, own)

        return replace(signal, loss=loss)
