"""Grading replies, each by its own problem's grader."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.settings import parse
from reflectory.tasks.graders.base import PYTHON_FUNCTION, Grade, Grader, Response
from reflectory.tasks.graders.kinds import Written, one_grader
from reflectory.tasks.graders.weighted import WeightedGrader
from reflectory.tasks.grading.faults import GRADING_FAULTS, WATCHES
from reflectory.tasks.problems import Attempt, Problem


def _any_grader(given: Any) -> Any:
    is_sum = isinstance(given, dict) and ("rewards" in given or given.get("name") == "sum")
    if isinstance(given, list):
        raise ValueError("to sum several, name each under `rewards`, as in {rewards: {a: exact}}")
    grader = WeightedGrader.model_validate(given) if is_sum else one_grader(given)
    if isinstance(grader, Grader):
        grader.refuse_unused("unless the grader is one of several `rewards`", "weight")
    return grader


# A name, `file.py:function`, or a map.
AnyGrader = Annotated[
    SerializeAsAny[Grader],
    BeforeValidator(_any_grader, json_schema_input_type=Written | WeightedGrader),
]

# The recipe's graders, by their stored form, which does not say how fast to ask a judge.
IN_USE: dict[str, Grader] = {}

# Methods, miners and validation all grade replies, so a caller's function is set around a run.
_INSTEAD: ContextVar[Grader | None] = ContextVar("grader", default=None)


@contextmanager
def using_grader(grader: Grader | None) -> Iterator[None]:
    """Within the block, this grader grades every reply. With None, the problems' own do."""
    earlier = _INSTEAD.set(grader)
    try:
        yield
    finally:
        _INSTEAD.reset(earlier)


def grader_of(problem: Problem) -> Grader:
    return _INSTEAD.get() or IN_USE.get(problem.grader) or _from_stored(problem.grader)


@lru_cache(maxsize=64)
def _from_stored(stored: str) -> Grader:
    if stored == PYTHON_FUNCTION:
        raise ReflectoryError("A Python function grades these problems: give it as `reward`.")
    grader: Grader = parse(AnyGrader, json.loads(stored or "{}"), "grader", "A problem")
    return grader


def grade_responses(responses: Sequence[Response]) -> list[Grade | None]:
    """A problem with no answer gets no grade.

    The reward that an environment gave stands, if the grader would only check the final answer.
    """
    rows_of, grades = defaultdict(list), dict[int, Grade]()
    for row, response in enumerate(responses):
        given, problem = response.environment_reward, response.problem
        if given is not None and grader_of(problem).grades_final_answer:
            grades[row] = Grade(given)
        elif problem.answer is not None:
            rows_of[PYTHON_FUNCTION if _INSTEAD.get() else problem.grader].append(row)
    for stored, rows in rows_of.items():
        grader = grader_of(responses[rows[0]].problem)
        size = grader.batch_size or len(rows)
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            asked = [responses[row] for row in part]
            found = grader(asked)
            _record(stored, grader, asked, found)
            if grader.headline == "win_rate" and not all(0 <= one.score <= 1 for one in found):
                raise ReflectoryError(
                    f"{grader.title} gives scores outside 0 to 1, which make no win rate. Use "
                    "`measure: score`."
                )
            grades.update(zip(part, found, strict=True))
    return [grades.get(row) for row in range(len(responses))]


def grade(problems: Sequence[Problem], texts: Sequence[str]) -> list[Grade]:
    """Of finished replies that have no tokens here, to problems that have answers."""
    return [found or Grade(0.0) for found in grade_replies(problems, texts)]


def grade_replies(problems: Sequence[Problem], replies: Sequence[str | None]) -> list[Grade | None]:
    """A reply of None was cut off."""
    pairs = zip(problems, replies, strict=True)
    return grade_responses([Response(p, reply or "", reply is None) for p, reply in pairs])


def have_open_measure(problems: Iterable[Problem]) -> bool:
    return all(grader_of(problem).has_open_measure for problem in problems)


def as_graded(
    problem: Problem, response: str, truncated: bool, tokens: int, grade: Grade | None
) -> Attempt:
    asked = problem.id, problem.question, problem.answer
    if grade is None:
        return Attempt(*asked, response, None, truncated, tokens)
    graded = Attempt(*asked, response, grade.correct, truncated, tokens, grade.score, grade.fault)
    return replace(graded, measure=grader_of(problem).headline, parts=dict(grade.parts))


def _record(
    stored: str, grader: Grader, responses: Sequence[Response], grades: Sequence[Grade]
) -> None:
    """Count the faults. A reply that was cut off and earned nothing shows no grader at work."""
    for found in (found for found in grades if found.fault):
        if not GRADING_FAULTS[f"{found.fault}s"]:
            why = f"{found.cause}. Any more are only counted."
            note(f"A reply could not be graded, and is left out: {why}")
        GRADING_FAULTS[f"{found.fault}s"] += 1
    pairs = zip(responses, grades, strict=True)
    seen = [(r, g) for r, g in pairs if g.fault or g.score or not r.truncated]
    if seen:
        causes, ids = [g.cause for _, g in seen], [r.problem.id for r, _ in seen]
        WATCHES[stored].record(causes, grader.title, ids)
