"""Learning from pairs of replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Trajectory
from reflectory.tasks.problems import Problem
from reflectory.training.aggregation import sequence_sum
from reflectory.training.batch import Batch, Step
from reflectory.training.rescoring import logprobs_under
from reflectory.training.rollouts import demonstrated
from reflectory.training.signals import Loss, Signal


@dataclass(frozen=True)
class Compared(Problem):
    """Its `solution` is the preferred reply."""

    rejected: str = ""


def with_rejected(step: Step, chosen: list[Trajectory]) -> list[Trajectory]:
    """Each is followed by the other reply of its pair."""
    both = []
    for better in chosen:
        problem = better.request.problem
        assert isinstance(problem, Compared)
        worse = demonstrated(step, better.request, replace(problem, solution=problem.rejected))
        both += [replace(better, reward=1), replace(worse, reward=0)]
    return both


@dataclass(frozen=True)
class Preference:
    """DPO's loss.

    A pair's loss is no sum over tokens, and a chunk holds only some of them. So its value and its
    slope are found in a pass without gradients, and each token gets its part of both.
    """

    reference: View
    beta: float

    def __call__(self, batch: Batch) -> Signal:
        policy, pairs = View(batch.step.policy), batch.rows // 2
        reference, first = batch.scores(self.reference).sampled, batch.scores(policy).sampled
        signs = 1 - 2 * (batch.rows % 2)

        def margins_at(logprobs: Tensor) -> Tensor:
            zeros = logprobs.new_zeros(len(batch.groups))
            return self.beta * zeros.index_add(0, pairs, signs * (logprobs - reference))

        def pulls_at(margins: Tensor) -> Tensor:
            return self.beta * signs * torch.sigmoid(-margins)[pairs]

        def loss_at(margins: Tensor) -> Loss:
            values, pulls = (-logsigmoid(margins) / pairs.bincount())[pairs], pulls_at(margins)

            def loss(now: Distribution, at: Tensor) -> Tensor:
                # Doubled, since the mean is taken over replies and not over pairs.
                return 2 * (values[at] - pulls[at] * (now.sampled - now.sampled.detach()))

            return loss

        def renewed(rows: Sequence[int]) -> Loss:
            now = logprobs_under(policy, batch.step, [batch.trajectories[r] for r in sorted(rows)])
            in_update = torch.isin(batch.rows, batch.rows.new_tensor(rows))
            return loss_at(margins_at(first.masked_scatter(in_update, now)))

        margins = margins_at(first)
        batch.step.log("preference/margin", *margins.tolist())
        batch.step.log("preference/weight", *torch.sigmoid(-margins).tolist())
        return Signal(
            "preference",
            loss_at(margins),
            batch.mask,
            sequence_sum,
            rewards=lambda: pulls_at(margins),
            from_grader=True,
            renewed=renewed,
        )
