from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import POLICY
from reflectory.methods.base import REINFORCING, Hook, Method
from reflectory.training.losses.advantages import (
    Advantage,
    Deviation,
    GroupRelative,
    ShapedReward,
    TurnRelative,
    outcome,
)
from reflectory.training.losses.policy_gradient import EntropyBonus, PolicyGradient, SampledKl
from reflectory.training.losses.signals import AGGREGATIONS, AggregationName, Term
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval


class Grpo(Method):
    """Reinforce the attempts that beat the others at the same problem."""

    paper: ClassVar[str] = "arXiv:2402.03300"
    offers: ClassVar[frozenset[Hook]] = REINFORCING | {Hook.POLICY_GUIDANCE}

    name: str = "grpo"
    rollouts: int = Field(default=8, ge=2)
    """Replies for each prompt."""
    std: Deviation = "sample"
    """The deviation that advantages are divided by."""
    relative_to: Literal["episodes", "turns"] = "episodes"
    """What a group's mean and deviation are taken over. With `turns`, long episodes count more."""
    invalid_penalty: NonNegativeFloat = 0.0
    """With `relative_to: turns`: what a turn loses from its reward if its action is invalid."""
    aggregation: AggregationName = "sequence_mean"
    """How the tokens' losses are averaged. `fixed_length` divides by `max_new_tokens`."""
    clip_low: UnitInterval = 0.2
    """How far below 1 the ratio may go. It matters only with several updates in a step."""
    clip_high: NonNegativeFloat = 0.2
    """How far above 1 the ratio may go."""
    kl: NonNegativeFloat = 0.0
    """Weight of the k3 penalty for leaving the phase's starting model."""
    entropy_bonus: NonNegativeFloat = 0.0
    """Weight of a reward for the policy's entropy."""

    @model_validator(mode="after")
    def _has_turns_to_penalise(self) -> Self:
        if self.invalid_penalty and self.relative_to != "turns":
            raise ValueError("`invalid_penalty` must be 0 without `relative_to: turns`")
        return self

    def reward(self) -> ShapedReward:
        return outcome

    def advantage(self, setup: Setup) -> Advantage:
        if self.relative_to == "turns":
            return TurnRelative(self.std, self.reward(), self.invalid_penalty)
        return GroupRelative(self.std, self.reward())

    def term(self, usual: PolicyGradient) -> Term:
        return usual

    def objective(self, setup: Setup) -> Objective:
        return self.objective_with(setup, self.advantage(setup))

    def objective_with(self, setup: Setup, advantage: Advantage) -> Objective:
        aggregation = AGGREGATIONS[self.aggregation]
        terms = [self.term(PolicyGradient(advantage, self.clip_low, self.clip_high, aggregation))]
        if self.kl:
            terms.append(SampledKl(View(setup.start, POLICY), self.kl, aggregation))
        if self.entropy_bonus:
            terms.append(EntropyBonus(self.entropy_bonus, aggregation))
        return Objective(setup.answered_problems(self.name), tuple(terms), self.rollouts)
