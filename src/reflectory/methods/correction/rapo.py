"""RAPO: a reward for few checks after the first right answer (arXiv:2601.01718).

    v    = the number of answers that follow the first right one           `checks_after`
    R_v  = for a right reply, 1 up to lo, and falling to 0 at hi           `few_checks`
    R    = [a right answer appears] + R_v + [the final answer is right]    `Rapo.with_rewards`
    drop tied groups, and fill the batch with those that pass most often   `refilled`
    L    = PPO's loss, always clipped where A < 0, on uncertain tokens     `Rapo.loss_term`

lo and hi are `free_checks` and `most_checks` where at least half of a group is right, and otherwise
the group's least and greatest v. A is GRPO's advantage of R.
"""

import math
from dataclasses import replace
from itertools import cycle, islice
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.methods.answers_on_the_way import are_right, require_right_or_wrong, with_own_parts
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.tasks.grading.candidates import candidates
from reflectory.training.batch import Batch, Step, rows_by_group
from reflectory.training.losses.policy_gradient import bounded_ratio
from reflectory.training.losses.signals import AggregationName, ClippedLoss, Signal
from reflectory.training.objective import Objective, Setup


class Rapo(Grpo):
    """RAPO rewards a right answer, and few further checks once the reasoning has found it."""

    paper: ClassVar[str] = "arXiv:2601.01718"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.GROUPS}
    plays_episodes: ClassVar[bool] = False

    name: str = "rapo"
    free_checks: NonNegativeInt = 2
    """How many answers may follow the first right one at no cost."""
    most_checks: NonNegativeInt = 10
    """The number of such answers at which the reward for few checks has fallen to 0."""
    kept_share: float = Field(default=0.2, gt=0, le=1)
    """The share of each reply's tokens, those with the highest entropy, that are trained on."""
    aggregation: AggregationName = "token_mean"
    clip_high: NonNegativeFloat = 0.28

    @model_validator(mode="after")
    def _has_bounds_in_order(self) -> Self:
        if self.most_checks < self.free_checks:
            raise ValueError("`most_checks` cannot be below `free_checks`")
        return self

    def objective(self, setup: Setup) -> Objective:
        grpo = super().objective(setup)
        require_right_or_wrong(grpo.problems, self.name)
        return replace(grpo, reviews=(self.with_rewards, refilled))

    def with_rewards(self, step: Step, replies: list[Trajectory]) -> list[Trajectory]:
        checks = [*map(checks_after, are_right(replies, [*map(stated_in, replies)]), replies)]
        rewarded = []
        for rows in rows_by_group(t.request.group for t in replies):
            seen = [v for row in rows if (v := checks[row]) is not None]
            is_easy = 2 * sum(replies[row].correct for row in rows) >= len(rows)
            low, high = self.free_checks, self.most_checks
            low, high = (low, high) if is_easy or not seen else (min(seen), max(seen))
            for reply, v in ((replies[row], checks[row]) for row in rows):
                few = few_checks(v or 0, low, high) * reply.correct
                parts = {"appears": v is not None, "few_checks": few, "final": reply.correct}
                rewarded.append(
                    with_own_parts(step, reply, **{k: (1, x) for k, x in parts.items()})
                )
        return rewarded

    def loss_term(self, batch: Batch, advantages: Tensor) -> Signal:
        ppo, old, high = (
            super().loss_term(batch, advantages),
            batch.sampler_logprobs,
            self.clip_high,
        )
        usual = ppo.loss
        assert isinstance(usual, ClippedLoss)

        def is_capped(policy: Distribution, at: Tensor) -> Tensor:
            return (advantages[at] < 0) & (bounded_ratio(policy.sampled - old[at]) > 1 + high)

        loss = ClippedLoss(
            lambda p, at: torch.where(is_capped(p, at), -(1 + high) * advantages[at], usual(p, at)),
            lambda p, at: is_capped(p, at) | usual.clipped(p, at),
        )
        return replace(ppo, loss=loss, mask=ppo.mask & most_uncertain(batch, self.kept_share))


def stated_in(reply: Trajectory) -> list[str]:
    """The sentences that give an answer. To repeat it once after thinking is no check."""
    if reply.ending is not Ending.STOPPED:
        return []
    thought, said = (candidates(side) for side in reply.text.rpartition("</think>")[::2])
    return [
        one.sentence.replace("<think>", "") for one in thought + said[: -1 if thought else None]
    ]


def checks_after(are_answers_right: list[bool], reply: Trajectory) -> int | None:
    """None if no right answer appears. One that is only the final answer has no check after it."""
    if True in are_answers_right:
        return len(are_answers_right) - 1 - are_answers_right.index(True)
    return 0 if reply.correct else None


def few_checks(checks: int, low: int, high: int) -> float:
    return 1 if checks <= low else max(high - checks, 0) / max(high - low, 1)


def refilled(step: Step, replies: list[Trajectory]) -> list[Trajectory]:
    """The untied groups, and enough copies of the most often right to fill the last mini-batch."""
    groups = [
        [replies[n] for n in rows] for rows in rows_by_group(t.request.group for t in replies)
    ]
    kept = [group for group in groups if len({t.shaped_reward for t in group}) > 1]
    step.log("batch_filled", len(kept) / len(groups))
    size = math.ceil(step.training.prompts_per_step / step.training.updates_per_step)
    best = sorted(kept, key=lambda group: -sum(t.correct for t in group) / len(group))
    filled = enumerate([*kept, *islice(cycle(best), -len(kept) % size)])
    return [replace(t, request=replace(t.request, group=n)) for n, group in filled for t in group]


def most_uncertain(batch: Batch, share: float) -> Tensor:
    """[positions]: that share of each reply's tokens which has the highest entropy."""
    replies = batch.entropies().split(batch.rows.bincount().tolist())
    ranks = (own.argsort(descending=True, stable=True).argsort() for own in replies)
    return torch.cat([own < math.ceil(share * len(own) - 1e-9) for own in ranks])
