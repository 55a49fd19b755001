"""Learning from pairs of replies."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from reflectory.engine.chat.context_length import demonstrations_that_fit
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Hook, Method
from reflectory.mining.pairs import PAIRS, Pair
from reflectory.settings import Names
from reflectory.tables import read_table
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, Step, logprobs_under
from reflectory.training.losses.signals import Loss, Signal, sequence_sum
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrated, demonstrations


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
            recompute_loss=renewed,
        )


class Dpo(Method):
    """Prefer each pair's right reply to its wrong one, by more than the starting model does."""

    paper: ClassVar[str] = "arXiv:2305.18290"
    offers: ClassVar[frozenset[Hook]] = frozenset({Hook.OBJECTIVE, Hook.SNAPSHOT})
    plays_episodes: ClassVar[bool] = False

    name: str = "dpo"
    pairs: Annotated[str, Names("pairs")]
    """Mined `pairs` or `hinted_pairs`."""
    beta: PositiveFloat = 0.1
    """Multiplies the margin."""

    def objective(self, setup: Setup) -> Objective:
        return self.against(setup.start, setup)

    def against(self, reference: LanguageModel, setup: Setup) -> Objective:
        known = {problem.id: Compared(**asdict(problem)) for problem in setup.problems}
        # An imported pair need not be on a training problem. Importing keeps test problems out.
        compared = [
            replace(
                known.get(pair.problem_id) or Compared(pair.question),
                solution=pair.chosen,
                rejected=pair.rejected,
            )
            for pair in read_table(setup.resources.folder(self.pairs) / PAIRS, Pair)
            if pair.problem_id not in setup.left_out
        ]
        if not compared:
            raise ReflectoryError(
                f"'{self.pairs}' has no pair for this arm's problems. Its counts.json says why."
            )
        fitting, term = _that_fit(compared, setup.policy), Preference(View(reference), self.beta)
        return Objective(fitting, (term,), source=demonstrations, reviews=(with_rejected,))


def _that_fit(pairs: list[Compared], policy: LanguageModel) -> list[Compared]:
    """Those with room for both replies."""
    swapped = [replace(pair, solution=pair.rejected) for pair in pairs]
    fits = {*demonstrations_that_fit([*pairs, *swapped], policy.chat, policy.max_length)}
    if not (kept := [p for p, other in zip(pairs, swapped, strict=True) if {p, other} <= fits]):
        raise ReflectoryError(
            f"No pair fits in the {policy.max_length:,} tokens of {policy.name}'s context."
        )
    return kept
