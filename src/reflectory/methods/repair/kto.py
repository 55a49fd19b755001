"""KTO: Kahneman-Tversky optimisation (Ethayarajh et al., arXiv:2402.01306).

    s    = sum over a reply's tokens of ln p - ln ref                            `Kto.loss_term`
    z    = max(0, the batch's mean s of replies after another's prompt)          `reference_point`
    m    = beta * (s - z) for a good reply, and beta * (z - s) for a bad one     `Kto.loss_term`
    loss = mean over replies of w * (1 - sigmoid(m))                             `Kto.loss_term`

p is the policy, and ref is the policy when the phase began. z estimates the KL divergence between
them, and has no gradient. w is `desirable_weight` for a good reply, and `undesirable_weight` for a
bad one. As in DPO, a pass without gradients finds the margins, and each token gets its part of the
loss and of the gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from reflectory.engine.chat.context_length import demonstrations_that_fit
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Author, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.repair.dpo import Dpo
from reflectory.mining.pairs import with_solution
from reflectory.progress import note
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, Step, logprobs_under
from reflectory.training.losses.pairs import logprobs_now, token_loss
from reflectory.training.losses.signals import Loss, Signal, sequence_sum
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.rollouts import demonstrations
from reflectory.training.settings import Training

MOST_IMBALANCE = 2  # between the total weights of the good and the bad replies


@dataclass(frozen=True)
class Labelled(Problem):
    """A problem with one reply, good or bad, as its `solution`."""

    is_good: bool = True


class Kto(Dpo):
    """KTO makes good replies likelier and bad ones rarer, and needs no pairs of them."""

    paper: ClassVar[str] = "arXiv:2402.01306"

    name: str = "kto"
    beta: PositiveFloat = 0.1
    """The factor of a reply's log-ratio. The larger it is, the sooner a reply counts as learnt."""
    desirable_weight: PositiveFloat = 1.0
    """The weight of a good reply's loss."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of a bad reply's loss."""

    def phases(self, training: Training) -> list[Phase]:
        if training.prompts_per_step < 2:
            raise ValueError(
                "kto scores each reply after another's prompt too, so `prompts_per_step` must be "
                "at least 2"
            )
        return super().phases(training)

    def against(self, reference: LanguageModel, setup: Setup) -> Objective:
        replies = [
            Labelled(**with_solution(one, text), is_good=is_good)
            for one in self.feedback(setup)
            for text, is_good in ((one.solution, True), (one.rejected, False))
            if text is not None
        ]
        fitting = {*demonstrations_that_fit(replies, setup.policy.chat, setup.policy.max_length)}
        replies = [reply for reply in replies if reply in fitting]
        self._check_balance(replies)
        term = partial(self.loss_term, reference=View(reference))
        return Objective(replies, (term,), source=demonstrations, reviews=(with_labels,))

    def loss_term(self, batch: Batch, reference: View) -> Signal:
        rows, is_good = batch.rows, batch.mask.new_tensor([t.correct for t in batch.trajectories])
        signs = torch.where(is_good, 1.0, -1.0)  # [replies]
        weights = torch.where(is_good, self.desirable_weight, self.undesirable_weight)
        reference_logprobs, z = batch.scores(reference).sampled, reference_point(batch, reference)

        def margins_of(logprobs: Tensor) -> Tensor:
            """[positions] -> [replies]."""
            sums = torch.zeros_like(signs).index_add(0, rows, logprobs - reference_logprobs)
            return self.beta * signs * (sums - z)

        def slopes_of(margins: Tensor) -> Tensor:
            """[positions]: minus the derivative of a reply's loss by a token's log-probability."""
            return (self.beta * signs * weights * margins.sigmoid() * (-margins).sigmoid())[rows]

        def loss_of(margins: Tensor) -> Loss:
            values = (weights * (-margins).sigmoid() / rows.bincount())[rows]  # [positions]
            return partial(token_loss, values, slopes_of(margins))

        def recompute_loss(in_update: Sequence[int]) -> Loss:
            return loss_of(margins_of(logprobs_now(batch, in_update)))

        margins = margins_of(batch.scores(View(batch.step.policy)).sampled)
        batch.step.log("preference/margin", *margins.tolist())
        return Signal(
            "preference",
            loss_of(margins),
            batch.mask,
            sequence_sum,
            rewards=lambda: slopes_of(margins),
            from_grader=True,
            recompute_loss=recompute_loss,
        )

    def _check_balance(self, replies: Sequence[Labelled]) -> None:
        good = sum(reply.is_good for reply in replies)
        bad = len(replies) - good
        found = f"{self.source} has {good:,} good and {bad:,} bad replies that this arm can use"
        if not (good and bad):
            raise ReflectoryError(
                f"kto needs replies of both kinds, but {found}. A reply needs a verdict, such as "
                "a `label` of true or false, or a score beside other replies to its prompt. It "
                "must also be finished, and fit in the model's context."
            )
        ratio = self.desirable_weight * good / (self.undesirable_weight * bad)
        if not 1 / MOST_IMBALANCE <= ratio <= MOST_IMBALANCE:
            even = self.desirable_weight / ratio
            note(f"{found}. For both kinds to count equally, set `desirable_weight: {even:.2g}`.")


def reference_point(batch: Batch, reference: View) -> Tensor:
    """z, from each prompt of the batch followed by the reply before its own."""
    step, own = batch.step, batch.trajectories
    mismatched = []
    for one, other in zip(own, [own[-1], *own[:-1]], strict=True):
        room = step.policy.max_length - one.prompt_length
        mismatched.append(one.history(0).extended(other.reply[:room], Author.DEMONSTRATION))
    now, then = (logprobs_under(v, step, mismatched) for v in (View(step.policy), reference))
    return ((now - then).sum() / len(own)).clamp(min=0)


def with_labels(step: Step, replies: list[Trajectory]) -> list[Trajectory]:
    """A good reply gets the reward 1, and a bad one 0."""
    labelled = []
    for reply in replies:
        problem = reply.request.problem
        assert isinstance(problem, Labelled)
        labelled.append(replace(reply, reward=float(problem.is_good)))
    return labelled
