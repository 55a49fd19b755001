"""Divergences between next-token distributions, given as [positions, vocabulary] log-probs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution, Scores, View
from reflectory.engine.trajectory import POLICY
from reflectory.engine.vocabulary import IMPOSSIBLE
from reflectory.training.batch import Batch

SupportName = Literal["student", "teacher", "union", "intersection"]


def kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second). [positions, vocabulary] -> [positions]."""
    return (first.exp() * (first - second)).sum(-1)


def generalised_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """beta * KL(q || m) + (1 - beta) * KL(p || m), where m = beta * q + (1 - beta) * p.

    This tends to 0 at both ends, so beta = 0 is defined as the forward KL and 1 as the reverse KL.
    """
    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


@dataclass(frozen=True)
class Support:
    """The tokens on which two distributions are compared."""

    top_k: int | None = None  # None is the whole vocabulary
    of: SupportName = "student"
    # Keep the mass outside as one more outcome, rather than renormalise without it.
    tail: bool = False

    def __post_init__(self) -> None:
        if self.top_k == 1 and self.of != "union" and not self.tail:
            raise ValueError(
                "on one renormalised token the loss is always 0, so `top_k: 1` trains nothing. "
                "Raise it"
            )

    def lookup(self, batch: Batch, teacher: Scores) -> Callable[[Tensor], Distribution]:
        """The teacher's distributions, as far as `restrict` needs them. A server tells no more."""
        if (k := self.top_k) is None:
            return teacher.at

        def students_top() -> Tensor:
            student, known = batch.scores(View(batch.step.policy, POLICY)), teacher.known

            def top(at: Tensor) -> list[Tensor]:
                logprobs = student.at(at).logprobs
                logprobs = logprobs if known is None else logprobs.masked_fill(~known, IMPOSSIBLE)
                # Twice as many as are compared, since the step's updates reorder them.
                return [logprobs.topk(min(2 * k, logprobs.shape[-1])).indices]

            return batch.share.map(top, student.vocabulary_size)[0]

        candidates = students_top if self.of in ("student", "union") else None
        return teacher.near_top(0 if self.of == "student" else k, candidates)

    def restrict(self, student: Distribution, teacher: Distribution) -> tuple[Tensor, Tensor]:
        """Both log-probabilities on the support. A token that the teacher lacks is outside it."""
        pair = student.logprobs, teacher.logprobs
        if teacher.known is not None:
            pair = _renormalised(pair[0], teacher.known), _renormalised(pair[1], teacher.known)
        if self.top_k is None:
            return pair
        students, teachers = (_top_mask(logprobs, self.top_k) for logprobs in pair)
        inside = {
            "student": students,
            "teacher": teachers,
            "union": students | teachers,
            "intersection": students & teachers,
        }[self.of]
        restricted = _with_tail if self.tail else _renormalised
        return restricted(pair[0], inside), restricted(pair[1], inside)


def _top_mask(logprobs: Tensor, k: int) -> Tensor:
    top = logprobs.detach().topk(min(k, logprobs.shape[-1])).indices
    return torch.zeros_like(logprobs, dtype=torch.bool).scatter_(-1, top, True)


def _renormalised(logprobs: Tensor, inside: Tensor) -> Tensor:
    return logprobs.masked_fill(~inside, IMPOSSIBLE).log_softmax(-1)


def _with_tail(logprobs: Tensor, inside: Tensor) -> Tensor:
    tail = logprobs.masked_fill(inside, IMPOSSIBLE).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.masked_fill(~inside, IMPOSSIBLE), tail], dim=-1)
