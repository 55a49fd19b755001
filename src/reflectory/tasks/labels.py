"""Telling a task of classification, whose answers are a few labels, from any other."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reflectory.tasks.problems import Problem

LONGEST_LABEL = 80  # characters
_WHOLE_NUMBER = re.compile(r"-?\d{1,6}")


def are_labels(answers: Iterable[str | None]) -> bool:
    """They come up again and again, and are words or else the numbers of classes."""
    given = [answer for answer in answers if answer]
    distinct = set(given)
    if len(distinct) < 2 or 2 * len(distinct) > len(given):
        return False
    if all(map(_WHOLE_NUMBER.fullmatch, distinct)):
        # Results of calculations recur too, but they leave gaps.
        numbers = sorted(map(int, distinct))
        return abs(numbers[0]) <= 1 and numbers[-1] - numbers[0] < len(numbers) + 2
    words = [answer for answer in given if any(map(str.isalpha, answer))]
    return 2 * len(words) > len(given) and max(map(len, distinct)) <= LONGEST_LABEL


def solved_by_labels(problems: Sequence[Problem]) -> list[Problem]:
    """A label is all there is to write. Other bare answers would teach a model to skip working."""
    answered = [problem for problem in problems if problem.answer and not problem.environment]
    if not are_labels(problem.answer for problem in answered):
        return []
    return [replace(problem, solution=problem.answer) for problem in answered]
