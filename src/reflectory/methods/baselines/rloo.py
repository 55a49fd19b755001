"""RLOO: REINFORCE with a leave-one-out baseline (arXiv:2402.14740).

    R    = outcome reward - kl * sum over tokens of ln p_old(y) - ln start(y)   `Rloo.loss_term`
    A    = R - mean of the group's other rewards                                `leave_one_out`
    loss = mean over replies of -A * sum over tokens of ln p(y)                 `Rloo.loss_term`

A group is the replies to one prompt, and y is a sampled token. p is the policy, p_old the policy
when it sampled, and start the policy when the phase began.
"""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY
from reflectory.methods.base import REINFORCING, Hook, Method
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import group_advantages, outcome_reward
from reflectory.training.losses.signals import Signal, sequence_sum
from reflectory.training.objective import Objective, Setup


class Rloo(Method):
    """RLOO is REINFORCE on whole replies, with the other replies' mean reward as baseline."""

    paper: ClassVar[str] = "arXiv:2402.14740"
    offers: ClassVar[frozenset[Hook]] = REINFORCING | {Hook.POLICY_GUIDANCE}

    name: str = "rloo"
    rollouts: int = Field(default=8, ge=2)
    """The number of replies that are sampled for each prompt."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL penalty. This multiple of a reply's log-ratio to the model that the
    phase started from is subtracted from its reward."""

    def objective(self, setup: Setup) -> Objective:
        term = partial(self.loss_term, start=View(setup.start, POLICY) if self.kl else None)
        return Objective(setup.answered_problems(self.name), (term,), self.rollouts)

    def loss_term(self, batch: Batch, start: View | None) -> Signal:
        old = batch.sampler_logprobs
        rewards = old.new_tensor([outcome_reward(t) for t in batch.trajectories])
        if start:
            rewards.index_add_(0, batch.rows, batch.scores(start).sampled - old, alpha=self.kl)
        advantages = leave_one_out(batch, rewards.tolist())

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return -advantages[at] * policy.sampled

        return Signal(
            "policy",
            loss,
            batch.mask,
            sequence_sum,
            zero_gradient=advantages == 0,
            rewards=lambda: advantages,
            from_grader=True,
        )


def leave_one_out(batch: Batch, rewards: Sequence[float]) -> Tensor:
    """[positions]: in a group of G replies, this is G / (G - 1) * (R - mean(R))."""
    sizes = {row: len(rows) for rows in batch.groups for row in rows}
    # Grading faults can leave a reply alone in its group, with no advantage.
    scales = [sizes[row] / max(sizes[row] - 1, 1) for row in range(len(sizes))]
    return group_advantages(batch, rewards, "none") * batch.spread(scales)
