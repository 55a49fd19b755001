from functools import partial
from typing import ClassVar

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY
from reflectory.methods.base import REINFORCING, Hook, Method
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import outcome, relative_to_group
from reflectory.training.losses.signals import Signal, sequence_sum
from reflectory.training.objective import Objective, Setup


class Rloo(Method):
    """REINFORCE on whole replies, against the mean of the other attempts."""

    paper: ClassVar[str] = "arXiv:2402.14740"
    offers: ClassVar[frozenset[Hook]] = REINFORCING | {Hook.POLICY_GUIDANCE}

    name: str = "rloo"
    rollouts: int = Field(default=8, ge=2)
    """Replies for each prompt."""
    kl: NonNegativeFloat = 0.0
    """So much of a reply's log-ratio to the phase's starting model comes off its reward."""

    def objective(self, setup: Setup) -> Objective:
        term = partial(self.reinforce, View(setup.start, POLICY) if self.kl else None)
        return Objective(setup.answered_problems(self.name), (term,), self.rollouts)

    def reinforce(self, start: View | None, batch: Batch) -> Signal:
        old = batch.sampler_logprobs
        rewards = old.new_tensor([outcome(batch, t) for t in batch.trajectories])
        if start:
            rewards.index_add_(0, batch.rows, batch.scores(start).sampled - old, alpha=self.kl)
        sizes = {row: len(rows) for rows in batch.groups for row in rows}
        # Grading faults can leave a reply alone in its group, with no advantage.
        scales = [sizes[row] / max(sizes[row] - 1, 1) for row in range(len(sizes))]
        advantages = relative_to_group(batch, rewards.tolist(), "none") * batch.spread(scales)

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
