"""Forecasts of an arm's gain over its start, and the verdict that follows from them.

A verdict is a prediction and not a test. Calling a good arm bad is as wrong as the reverse, so the
verdict goes by the forecast's value, and its interval only says whether the call is close.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from reflectory.evaluation.probes.findings import MIN_PROBLEMS
from reflectory.evaluation.statistics import Estimate

Verdict = Literal["promising", "no_gain", "harmful", "cannot_tell", "not_probed"]

# Measuring stops early only this many standard errors from the threshold, and after so many
# problems. The bar is high because each look is a further chance to stop on luck (Haybittle-Peto).
SETTLED, FEWEST_TO_SETTLE = 3, 32


@dataclass(frozen=True)
class Forecast:
    """A gain in the units of the problems' measure, with its standard error."""

    value: float
    error: float
    problems: int
    span: float = 1  # the highest score less the lowest

    @classmethod
    def mean_of(cls, gains: ArrayLike, span: float, unseen: float | None = None) -> Self:
        """One imagined problem gains `unseen`, or a whole span, so that few never look certain."""
        found = np.asarray(gains, dtype=float)
        squares = float(found.var()) * len(found) + (span if unseen is None else unseen) ** 2
        return cls(float(found.mean()), math.sqrt(squares) / len(found), len(found), span)

    def scaled(self, factor: float) -> Self:
        return replace(self, value=self.value * factor, error=self.error * factor)

    def doubted(self, error: float) -> Self:
        """With a further error, which more problems would not shrink."""
        return replace(self, error=math.hypot(self.error, error))

    def interval(self, coverage: float = 0.95) -> Estimate:
        """No end lies further from zero than a gain can."""
        reach = self.error * float(stdtrit(max(self.problems - 1, 1), (1 + coverage) / 2))
        ends = self.value, self.value - reach, self.value + reach
        return Estimate(*(min(max(end, -self.span), self.span) for end in ends))

    def is_settled(self, smallest_gain: float) -> bool:
        distance = abs(self.value - smallest_gain * self.span)
        return self.problems >= FEWEST_TO_SETTLE and distance > SETTLED * self.error


def combined(parts: Sequence[Forecast], smallest_gain: float) -> Forecast | None:
    """Their mean, weighted by precision. None if they rest on too few problems.

    A gain takes a good signal and settings that learn from it, so a part that rules one out
    decides alone, unless it saw only a handful of problems.
    """
    problems = sum(part.problems for part in parts)
    if problems < MIN_PROBLEMS:
        return None
    span = max(part.span for part in parts)
    sound = (part for part in parts if part.problems >= MIN_PROBLEMS)
    lowest = min(sound, key=lambda part: part.interval(0.9).high, default=None)
    if lowest and lowest.interval(0.9).high < smallest_gain * span:
        return replace(lowest, span=span)
    precisions = [1 / max(part.error, 1e-9 * span) ** 2 for part in parts]
    value = float(np.average([part.value for part in parts], weights=precisions))
    return Forecast(value, sum(precisions) ** -0.5, problems, span)


def verdict_on(forecast: Forecast, smallest_gain: float) -> tuple[Verdict, str]:
    """With the advice that words it."""
    threshold, likely = smallest_gain * forecast.span, forecast.interval()
    close = ", but it is a close call." if likely.low < threshold < likely.high else "."
    if forecast.value > threshold:
        return "promising", f"The probe expects it to beat its start{close}"
    if likely.high < 0 and forecast.value < -threshold:
        return "harmful", "The probe expects it to end below its start."
    return "no_gain", f"The probe expects no gain over its start{close}"


def cannot_tell(cause: str) -> tuple[Verdict, str]:
    return "cannot_tell", f"The probe can't tell, and the arm may well help. {cause}"
