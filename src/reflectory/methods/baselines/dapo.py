"""DAPO: decoupled clip and dynamic sampling policy optimisation (Yu et al., arXiv:2503.14476).

    keep a group only if its outcome rewards differ                      `Dapo.dynamic_sampling`
    P    = clip((n - (N - B)) / B, 0, 1)                                 `overlong_penalty`
    R    = outcome reward - P                                            `Dapo.reward`
    A    = (R - mean(R)) / (std(R) + 1e-6), within the group             `group_advantages`
    loss = mean over all tokens of PPO's loss, clipped at 0.8 and 1.28   `Grpo.loss_term`

n is the reply's length in tokens, or the length of an episode's longest turn. N is the length limit
of a turn, and B is the share `overlong_buffer` of N.
"""

from collections import Counter
from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from reflectory.engine.trajectory import Trajectory
from reflectory.methods.base import Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.training.batch import Batch, Step, rows_by_group
from reflectory.training.losses.advantages import outcome_reward
from reflectory.training.losses.signals import AggregationName
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts, on_policy
from reflectory.training.settings import UnitInterval


class Dapo(Grpo):
    """DAPO is GRPO with a higher upper clip, a token mean, resampling and a length penalty."""

    paper: ClassVar[str] = "arXiv:2503.14476"
    offers: ClassVar[frozenset[Hook]] = Grpo.offers - {Hook.GROUPS}

    name: str = "dapo"
    aggregation: AggregationName = "token_mean"
    clip_high: NonNegativeFloat = 0.28
    overlong_buffer: UnitInterval = 0.2
    """The last share of `max_new_tokens`, over which the length penalty rises from 0 to 1."""
    max_rounds: PositiveInt = 4
    """The most rounds of sampling in a step. After them, the step trains on the groups with unequal
    rewards that it has found."""

    def reward(self, batch: Batch, trajectory: Trajectory) -> float:
        lengths = Counter(trajectory.turns[p] for p in trajectory.trained_positions)
        longest, limit = max(lengths.values(), default=0), batch.step.training.max_new_tokens
        penalty = overlong_penalty(longest, limit, self.overlong_buffer * limit)
        return super().reward(batch, trajectory) - penalty

    def objective(self, setup: Setup) -> Objective:
        return replace(super().objective(setup), source=self.dynamic_sampling)

    def dynamic_sampling(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        """Discard groups whose rewards are all equal, and sample more until the batch is full."""
        wanted = step.training.prompts_per_step
        kept: list[list[Trajectory]] = []
        for round_number in range(self.max_rounds):
            sampled = on_policy(step, rollouts, round_number)
            for rows in rows_by_group(t.request.group for t in sampled):
                if len({outcome_reward(sampled[row]) for row in rows}) > 1:
                    kept.append([sampled[row] for row in rows])
            if len(kept) >= wanted:
                break
        step.log("batch_filled", min(len(kept) / wanted, 1))
        return [trajectory for group in kept[:wanted] for trajectory in group]


def overlong_penalty(length: int, limit: int, buffer: float) -> float:
    """It rises from 0 to 1 over the last `buffer` tokens before the limit."""
    excess = length - (limit - buffer)
    return min(excess / buffer, 1) if excess > 0 and buffer > 0 else 0
