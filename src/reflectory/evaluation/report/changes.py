"""What training changed, problem by problem."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from reflectory.evaluation.benchmarks import graded
from reflectory.tasks.problems import Attempt, by_problem

ENDING = 200  # characters


@dataclass(frozen=True)
class Change:
    before: Attempt
    after: Attempt


def misses_format(attempt: Attempt) -> bool:
    """Graded wrong, though it ends near the reference, which it did not copy from the question."""
    if attempt.correct or attempt.truncated or attempt.grading_fault or not attempt.answer:
        return False
    reference = re.compile(rf"(?<![\w.,/-]){re.escape(attempt.answer)}(?!\w|[.,/]\d)", re.I)
    return bool(reference.search(attempt.response[-ENDING:])) and not reference.search(
        attempt.question
    )


def gain_where(
    fault: Callable[[Attempt], bool], start: Sequence[Attempt], trained: Sequence[Attempt]
) -> float:
    """The part of all accuracy that was won on attempts where the starting model had this fault."""
    after = by_problem(trained)
    return fmean(
        fmean(bool(a.correct) for a in after[s.problem_id]) if fault(s) else 0 for s in start
    )


def changes(start: Sequence[Attempt], trained: Sequence[Attempt]) -> dict[str, list[Change]]:
    """Problems that went from mostly wrong to mostly right, or back, with typical replies."""
    found: dict[str, list[Change]] = {"fixed": [], "broke": []}
    earlier, later = by_problem(graded(start)), by_problem(graded(trained))
    for key in sorted(earlier.keys() & later.keys()):
        before, after = _typical(earlier[key]), _typical(later[key])
        if before.correct != after.correct:
            found["fixed" if after.correct else "broke"].append(Change(before, after))
    return found


def _typical(attempts: list[Attempt]) -> Attempt:
    return sorted(attempts, key=lambda attempt: bool(attempt.correct))[(len(attempts) - 1) // 2]
