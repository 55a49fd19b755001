"""The training problems from which a benchmark's rival gets its examples, and is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from reflectory.seeding import derive_seed
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.problems import Problem


@dataclass(frozen=True)
class Pool:
    """No problem is in both parts."""

    to_show: tuple[Problem, ...]
    to_choose_on: tuple[Problem, ...]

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

        def shuffled(problems: Sequence[Problem]) -> list[Problem]:
            distinct = {p.id: _gradable(p, tested[0]) for p in problems if p in alike}
            untested = distinct.keys() - {problem.id for problem in tested}
            return [distinct[key] for key in sorted(untested, key=derive_seed)]

        to_show, chosen = shuffled(train), [*filter(can_be_graded, shuffled(validation))][:size]
        lacking = min(size - len(chosen), len(to_show) // 2)
        chosen += [*filter(can_be_graded, reversed(to_show))][:lacking]
        taken = {problem.id for problem in (*chosen, *validation)}
        return cls(tuple(p for p in to_show if p.id not in taken), tuple(chosen))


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


def _gradable(problem: Problem, tested: Problem) -> Problem:
    """A chat or a pair that was only to be imitated can still be put to the benchmark's judge."""
    judge = grader_of(tested)
    if can_be_graded(problem) or judge.needs_answer or judge.reads_rows:
        return problem
    return replace(problem, grader=tested.grader, answer="", is_ranked=False)
