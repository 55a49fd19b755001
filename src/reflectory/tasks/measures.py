"""What a set of problems is judged by: the value that each reply has, and how that is worded."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance

from reflectory.tasks.problems import Attempt


@dataclass(frozen=True)
class Measure:
    name: str  # of its metric
    title: str
    unit: str  # the words after a difference
    read: Callable[[Attempt], float | None]
    is_share: bool = False  # it runs from 0 to 1, and is shown in percent. Others have any range.

    def of(self, attempt: Attempt) -> float | None:
        """None if the reply could not be graded."""
        return None if attempt.grading_fault else self.read(attempt)

    def values(self, attempts: Iterable[Attempt]) -> list[float]:
        return [value for value in map(self.of, attempts) if value is not None]

    def mean(self, attempts: Iterable[Attempt]) -> float:
        return fmean(self.values(attempts) or [0])

    @property
    def scale(self) -> int:
        return 100 if self.is_share else 1

    def number(self, value: float, doubt: float = 0, sign: str = "") -> str:
        """A score gets the decimals that show two digits of `doubt`, its interval's width."""
        if self.is_share:
            return f"{100 * value:{sign}.1f}"
        if not doubt:
            return f"{value:{sign}.4g}"
        return f"{value:{sign}.{max(1 - math.floor(math.log10(doubt)), 0)}f}"

    def level(self, value: float, doubt: float = 0) -> str:
        return self.number(value, doubt) + "%" * self.is_share

    def interval(self, value: float, low: float, high: float) -> str:
        ends = (self.number(end, high - low) for end in (low, high))
        return f"{self.level(value, high - low)} [{', '.join(ends)}]"

    def difference(self, value: float, low: float, high: float) -> str:
        return "{} [{}, {}]".format(*(self.number(x, high - low, "+") for x in (value, low, high)))


def _accuracy(attempt: Attempt) -> float | None:
    return attempt.score if attempt.measure == PREFERENCE.name else float(bool(attempt.correct))


def _score(attempt: Attempt) -> float | None:
    return attempt.score


ACCURACY = Measure("accuracy", "accuracy", "points", _accuracy, True)
SCORE = Measure("score", "mean score", "in mean score", _score)
WIN_RATE = Measure("win_rate", "win rate", "points of win rate", _score, True)
PREFERENCE = Measure(
    "preference_accuracy", "preference accuracy", "points of preference accuracy", _score, True
)
_RANKINGS = ("by_likelihood", "per_token")  # the shares that stand beside preference accuracy
MEASURES = {measure.name: measure for measure in (ACCURACY, SCORE, WIN_RATE, PREFERENCE)}


def measure_of(attempts: Iterable[Attempt]) -> Measure:
    """Sources with different measures have only their scores in common."""
    names = {attempt.measure for attempt in attempts}
    return MEASURES[names.pop()] if len(names) == 1 else SCORE


def needs_score(attempts: Sequence[Attempt]) -> bool:
    """Whether right and wrong account for less than half of the variance of their scores.

    So it is with a similarity or a rating, and not with a small bonus beside a right answer.
    A grader that gives verdicts of its own has said what accuracy means.
    """
    whole = [a for a in attempts if a.score is not None and not (a.truncated or a.grading_fault)]
    sides = [[a.score or 0 for a in whole if bool(a.correct) is side] for side in (False, True)]
    if not whole or max(sides[0], default=0) >= 1 or min(sides[1], default=1) < 1:
        return False
    within = sum(len(scores) * pvariance(scores) for scores in sides if scores)
    return 2 * within > len(whole) * pvariance(sides[0] + sides[1])


def part(name: str) -> Measure:
    """One of several named rewards. A reply that was cut off earns 0, as it does in their sum."""

    def read(attempt: Attempt) -> float | None:
        return attempt.parts.get(name, 0.0 if attempt.truncated else None)

    return Measure(f"reward/{name}", name, f"in {name}", read, is_share=name in _RANKINGS)


def parts_of(attempts: Iterable[Attempt]) -> dict[str, Measure]:
    names = dict.fromkeys(name for attempt in attempts for name in attempt.parts)
    return {name: part(name) for name in names}
