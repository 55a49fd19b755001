"""Reading a batch with its teacher, which may differ from problem to problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch
from reflectory.training.losses.divergences import Support, generalised_jsd
from reflectory.training.losses.policy_gradient import PolicyGradient
from reflectory.training.losses.signals import Aggregation, Lookup, Signal, Term, token_mean

TeacherOf = Callable[[Problem], View]
Target = Callable[[Batch], Lookup]


def always(teacher: View) -> TeacherOf:
    return lambda problem: teacher


def by_domain(teachers: Mapping[str, View]) -> TeacherOf:
    """Each reads only its own domains' problems."""
    own = {
        domain: replace(view, domains=frozenset(d for d in teachers if teachers[d] == view))
        for domain, view in teachers.items()
    }
    return lambda problem: own[problem.domain]


def _shares(batch: Batch, teacher_of: TeacherOf) -> dict[View, Tensor]:
    """Each teacher's positions, as a mask."""
    views = [teacher_of(trajectory.request.problem) for trajectory in batch.trajectories]
    return {view: batch.spread([own == view for own in views]) for view in dict.fromkeys(views)}


def target_of(teacher_of: TeacherOf) -> Target:
    def target(batch: Batch) -> Lookup:
        parts = [(batch.scores(view), own) for view, own in _shares(batch, teacher_of).items()]
        if len(parts) == 1:
            return parts[0][0].at
        masks = [scores.known for scores, _ in parts if scores.known is not None]
        known = reduce(torch.logical_and, masks) if masks else None

        def at(positions: Tensor) -> Distribution:
            size = len(positions), batch.step.policy.chat.vocabulary_size
            logprobs = batch.sampler_logprobs.new_empty(size)
            for scores, own in parts:
                if (taught := own[positions]).any():
                    logprobs[taught] = scores.at(positions[taught]).logprobs
            return Distribution(logprobs, batch.tokens[positions], known)

        return at

    return target


@dataclass(frozen=True)
class TeacherLogRatio:
    """ln q(y) - ln p(y), and 0 where the teacher has no opinion.

    As a policy gradient, it descends the reverse KL in expectation.
    """

    teacher_of: TeacherOf

    def __call__(self, batch: Batch) -> Tensor:
        ratios = torch.zeros_like(batch.sampler_logprobs)
        for view, own in _shares(batch, self.teacher_of).items():
            scores = batch.scores(view)
            ratios += (scores.sampled - batch.sampler_logprobs) * (scores.knows_token & own)
        batch.step.log("teacher_reward", ratios.mean().item())
        return ratios


@dataclass(frozen=True)
class Shift:
    positive: View
    negative: View

    def __call__(self, batch: Batch) -> Callable[[Tensor | slice], Tensor]:
        """Some positions -> [positions, vocabulary] of ln positive - ln negative."""
        positive, negative = batch.scores(self.positive), batch.scores(self.negative)

        def at(positions: Tensor | slice) -> Tensor:
            shift = positive.at(positions).logprobs - negative.at(positions).logprobs
            for known in (positive.known, negative.known):
                if known is not None:
                    shift *= known  # a view has no opinion on a token that it lacks
            return shift

        return at

    def of_written(self, batch: Batch) -> Tensor:
        """[positions]: the shift of each token that the student wrote."""
        positive, negative = batch.scores(self.positive), batch.scores(self.negative)
        return (positive.sampled - negative.sampled) * positive.knows_token * negative.knows_token


@dataclass(frozen=True)
class WithTeacherMetrics:
    """A term that learns from this teacher, which is then watched for warning signs."""

    term: Term
    teacher: Target

    def __call__(self, batch: Batch) -> Signal:
        return replace(self.term(batch), teacher=self.teacher(batch))


def sampled_opd(
    teacher_of: TeacherOf,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    aggregation: Aggregation = token_mean,
) -> Term:
    term = PolicyGradient(TeacherLogRatio(teacher_of), clip_low, clip_high, aggregation, False)
    return WithTeacherMetrics(term, target_of(teacher_of))


@dataclass(frozen=True)
class Divergence:
    """Differentiated directly. `beta` 1 is the reverse KL, 0 the forward KL, between is JSD."""

    target: Target
    beta: float = 1.0
    support: Support = field(default_factory=Support)
    aggregation: Aggregation = token_mean

    def __call__(self, batch: Batch) -> Signal:
        target_at = self.target(batch)

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return generalised_jsd(*self.support.restrict(policy, target_at(at)), self.beta)

        def log_ratio(at: Tensor) -> list[Tensor]:
            target = target_at(at)
            ratios = (target.sampled - batch.sampler_logprobs[at]).nan_to_num()  # if not sampled
            return [ratios if target.known is None else ratios * target.known[target.tokens]]

        def rewards() -> Tensor:
            return batch.share.map(log_ratio, batch.step.policy.chat.vocabulary_size)[0]

        return Signal(
            "divergence", loss, batch.mask, self.aggregation, rewards=rewards, teacher=target_at
        )
