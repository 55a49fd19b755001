"""The training problems from which a benchmark's rival gets its examples, and is chosen."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.problems import Problem


@dataclass(frozen=True)
class Pool:
    """No problem is in both parts."""

    to_show: tuple[Problem, ...]
    to_choose_on: tuple[Problem, ...]
    validation_ids: frozenset[str]  # of those. The others are training problems.

    @classmethod
    def like(
        cls,
        tested: Sequence[Problem],
        train: Sequence[Problem],
        validation: Sequence[Problem],
        size: int,
    ) -> Self:
        """If there are not `size` validation problems, up to half of the others make up for it."""
        alike = {*_of_its_kind(tested, [*train, *validation])}
        by_grader = {problem.grader: problem for problem in tested}

        def shuffled(problems: Sequence[Problem]) -> list[Problem]:
            distinct = {p.id: _as_tested(p, by_grader.values()) for p in problems if p in alike}
            untested = distinct.keys() - {problem.id for problem in tested}
            return [distinct[key] for key in sorted(untested, key=derive_seed)]

        to_show, chosen = shuffled(train), [*filter(can_be_graded, shuffled(validation))][:size]
        validation_ids = frozenset(problem.id for problem in chosen)
        lacking = min(size - len(chosen), len(to_show) // 2)
        chosen += [*filter(can_be_graded, reversed(to_show))][:lacking]
        taken = {problem.id for problem in (*chosen, *validation)}
        return cls(tuple(p for p in to_show if p.id not in taken), tuple(chosen), validation_ids)


def can_be_graded(problem: Problem) -> bool:
    return problem.answer is not None and not problem.is_ranked


def _of_its_kind(tested: Sequence[Problem], problems: Sequence[Problem]) -> list[Problem]:
    """Of the same environment, or of none. Within those, the same source or grader is preferred."""

    def world(problem: Problem) -> str:
        return problem.environment and environment_of(problem.environment).title

    worlds, graders = {*map(world, tested)}, {problem.grader for problem in tested}
    names = {name for problem in tested for name in (problem.source, problem.domain)} - {""}
    playable = [problem for problem in problems if world(problem) in worlds]
    return (
        [problem for problem in playable if names & {problem.source, problem.domain}]
        or [problem for problem in playable if problem.grader in graders]
        or playable
    )


def _as_tested(problem: Problem, tested: Collection[Problem]) -> Problem:
    """With the benchmark's grader if that can grade it, even if it was only to be imitated.

    `tested` has a test problem for each of the benchmark's graders.
    """
    if can_be_graded(problem) and any(problem.grader == one.grader for one in tested):
        return problem
    for one in tested:
        regraded = replace(problem, grader=one.grader, answer=problem.answer or "", is_ranked=False)
        if _has_what_is_read(regraded, one):
            return regraded
    return problem


def _has_what_is_read(problem: Problem, tested: Problem) -> bool:
    def columns(one: Problem) -> set[str]:
        return {*json.loads(one.row or "{}")}

    grader = grader_of(tested)
    # An environment that gives its own reward leaves the grader no answer to ask for.
    needs_answer = grader.needs_answer and (tested.answer or not tested.environment)
    if needs_answer and not (problem.answer and grader.can_use(problem.answer)):
        return False
    reads_rows = grader.reads_rows or any(one.name == "reasoning_gym" for one in grader.leaves())
    if reads_rows and not (problem.row and columns(tested) <= columns(problem)):
        return False
    try:
        grader.check([problem])
    except ReflectoryError:
        return False
    return True
