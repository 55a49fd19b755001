"""Telling a task of classification, whose answers are a few labels, from any other."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reflectory.tasks.problems import Problem

LONGEST_LABEL = 80  # characters
_WHOLE_NUMBER = re.compile(r"-?\d{1,6}")
_WORDS = re.compile(r"[^\W\d]|^\D+$")  # or a symbol, such as an emoji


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
    words = [answer for answer in given if _WORDS.search(answer)]
    return 2 * len(words) > len(given) and max(map(len, distinct)) <= LONGEST_LABEL


def labels_by_source(problems: Iterable[Problem]) -> dict[str, set[str]]:
    """Of the sources whose answers are labels. In an episode, a reply is an action."""
    answers = defaultdict(list)
    for problem in problems:
        if problem.answer and not problem.environment:
            answers[problem.source].append(problem.answer)
    return {source: set(given) for source, given in answers.items() if are_labels(given)}


def describe_labels(answers: Sequence[str]) -> str:
    counts = Counter(answers)
    [(commonest, count)] = counts.most_common(1)
    return (
        f"its answers are {len(counts):,} labels, and always answering {commonest!r} would be "
        f"right on {count / len(answers):.1%} of it"
    )


def turns_by_answer(answers: Sequence[str | None], most: int) -> list[float]:
    """When to draw each, so that any first part has every answer in its share of those drawn.

    A turn is below 1 if it is one of the first `most` with its answer.
    """
    totals, seen, turns = Counter(answers), Counter[str | None](), []
    for answer in answers:
        turns.append((seen[answer] + 0.5) / min(totals[answer], most))
        seen[answer] += 1
    return turns


def solved_by_labels(problems: Sequence[Problem]) -> list[Problem]:
    """A label is all there is to write. Other bare answers would teach a model to skip working."""
    sources = labels_by_source(problems)
    answered = (p for p in problems if p.source in sources and p.answer and not p.environment)
    return [replace(problem, solution=problem.answer) for problem in answered]
