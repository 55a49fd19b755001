"""Telling from a task's answers which prompts are worth a try."""

from collections.abc import Sequence

from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.labels import are_labels
from reflectory.tasks.measures import ACCURACY
from reflectory.tasks.problems import Problem


def labels_of(problems: Sequence[Problem]) -> list[str]:
    """It is empty unless the answers are labels. In an episode, a reply is an action."""
    answers = [p.answer for p in problems if p.answer and not p.environment]
    return sorted({*answers}) if are_labels(answers) else []


def calls_for_working(problems: Sequence[Problem]) -> bool:
    """Whether the answers are checked, and are not labels.

    A grader that scores a whole reply's likeness to the reference would count working against it.
    """
    by_grader = {p.grader: p for p in problems if p.answer or not p.environment}
    return not labels_of(problems) and any(
        reward.checks_reference and reward.usual_measure == ACCURACY.name and reward.weight > 0
        for problem in by_grader.values()
        for reward in grader_of(problem).leaves()
    )


def shows_working(problem: Problem) -> bool:
    """Whether it has a solution that is more than its answer."""
    solution = (problem.solution or "").strip()
    return bool(problem.dialogue) or solution not in ("", (problem.answer or "").strip())
