"""A model's scores on a benchmark, and what can be concluded from them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from statistics import fmean
from typing import Self

from reflectory.evaluation.benchmarks import in_order
from reflectory.evaluation.statistics import (
    ALONE,
    Estimate,
    Standard,
    Table,
    accuracy,
    mean_score,
    paired_gain,
)
from reflectory.tasks.data.decontamination import near_duplicate_groups
from reflectory.tasks.measures import ACCURACY, Measure, measure_of
from reflectory.tasks.problems import Attempt, question_id


@dataclass(frozen=True)
class Scores:
    """One model's or arm's on one benchmark. Intervals hold whatever its ungraded replies were.

    A score of any range is taken to lie between the lowest and the highest that were seen.
    """

    value: float  # the mean over the graded replies
    table: Callable[[float], Table]  # if every ungraded reply had the given value
    measure: Measure = ACCURACY
    lowest: float = 0
    highest: float = 1
    is_share: bool = True  # by its measure, or because every value is 0 or 1

    @classmethod
    def of(cls, *runs: Sequence[Attempt], measure: Measure | None = None) -> Self:
        """Each run has attempts at the same problems. By default, they say what to measure."""
        measure, groups = measure or measure_of(runs[0]), groups_of(runs[0])
        values = [[[*map(measure.of, tries)] for tries in in_order(run)] for run in runs]
        known = [value for run in runs for value in measure.values(run)]
        has_ungraded = len(known) < sum(map(len, runs))

        @cache
        def table(ungraded: float) -> Table:
            def mean(tries: list[float | None]) -> float:
                return fmean(ungraded if value is None else value for value in tries)

            return Table([[*map(mean, run)] for run in values], groups)

        is_share = measure.is_share or {*known} <= {0, 1}
        seen = [*known, 0, 1] if is_share else known
        filled = table if has_ungraded else lambda _: table(0)
        return cls(fmean(known or [0]), filled, measure, min(seen), max(seen), is_share)

    @property
    def least(self) -> Table:
        return self.table(self.lowest)

    @property
    def problems(self) -> int:
        return int(self.least.sizes.sum())

    @property
    def distinct_problems(self) -> int:
        """With near-duplicates counted as one."""
        return len(self.least.sizes)

    def estimate(self) -> Estimate:
        """The value, with its own 95% interval."""
        ends, span = (self.lowest, self.highest), self.span_with(self)
        is_share = self.is_share and ends == (0, 1)
        tables = map(self.table, ends)
        worst, best = (accuracy(one) if is_share else mean_score(one, span) for one in tables)
        return Estimate(self.value, min(worst.low, self.value), max(best.high, self.value))

    def span_with(self, other: "Scores") -> float:
        """The largest difference that two of their replies can have."""
        return max(self.highest, other.highest) - min(self.lowest, other.lowest)

    def gain_over(self, baseline: "Scores", standard: Standard = ALONE) -> Estimate:
        if not (span := self.span_with(baseline)):
            return Estimate(0, 0, 0)  # exactly, where two means might differ by their rounding
        lowest, highest = min(self.lowest, baseline.lowest), max(self.highest, baseline.highest)
        at_worst = self.table(lowest), baseline.table(highest)
        at_best = self.table(highest), baseline.table(lowest)
        worst = paired_gain(*at_worst, standard, span)
        best = worst if at_best == at_worst else paired_gain(*at_best, standard, span)
        return Estimate(self.value - baseline.value, worst.low, best.high)

    def gain_over_best(self, *baselines: "Scores", standard: Standard = ALONE) -> Estimate:
        """The least of its gains. The interval holds whenever those on all the gains do."""
        gains = (astuple(self.gain_over(baseline, standard)) for baseline in baselines)
        return Estimate(*map(min, zip(*gains, strict=True)))


def groups_of(attempts: Sequence[Attempt]) -> list[int]:
    """A label for each problem, in order of id, which its near-duplicates share."""
    problems = [tries[0] for tries in in_order(attempts)]
    uses = Counter(problem.question for problem in problems)

    def is_a_world(problem: Attempt) -> bool:
        """Worlds of different seeds differ, however alike their first messages are."""
        is_seeded = problem.dialogue and problem.problem_id != question_id(problem.question)
        return bool(is_seeded) or uses[problem.question] > 1

    questions = tuple(problem.question for problem in problems if not is_a_world(problem))
    label_of = dict(zip(questions, _near_duplicate_groups(questions), strict=True))
    return [label_of.get(problem.question, -1 - place) for place, problem in enumerate(problems)]


# Every model of a report was asked the same questions.
_near_duplicate_groups = lru_cache(maxsize=64)(near_duplicate_groups)
