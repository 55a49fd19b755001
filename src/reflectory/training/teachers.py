"""Reading a batch with its teacher, which may differ from problem to problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch
from reflectory.training.signals import Lookup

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
