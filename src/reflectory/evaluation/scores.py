"""A model's scores on a benchmark, and what can be concluded from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from reflectory.evaluation.benchmarks import graded, in_order, problem_scores, share_right
from reflectory.evaluation.statistics import (
    ALONE,
    Estimate,
    Standard,
    Table,
    accuracy,
    paired_gain,
)
from reflectory.tasks.data.decontamination import near_duplicate_groups
from reflectory.tasks.problems import Attempt, question_id


@dataclass(frozen=True)
class Scores:
    """One model's or arm's on one benchmark. Intervals hold whatever its ungraded replies were."""

    value: float  # the share of graded replies that are right
    least: Table  # if every ungraded reply was wrong
    most: Table  # if every one was right

    @classmethod
    def of(cls, *runs: Sequence[Attempt]) -> Self:
        """Each run has attempts at the same problems."""
        groups = _groups([attempts[0] for attempts in in_order(runs[0])])
        least = most = Table([problem_scores(run) for run in runs], groups)
        judged = [attempt for run in runs for attempt in graded(run)]
        if len(judged) < sum(map(len, runs)):
            most = Table([problem_scores(run, ungraded=True) for run in runs], groups)
        return cls(share_right(judged), least, most)

    @property
    def problems(self) -> int:
        return int(self.least.sizes.sum())

    @property
    def distinct_problems(self) -> int:
        """With near-duplicates counted as one."""
        return len(self.least.sizes)

    def accuracy(self) -> Estimate:
        low, high = accuracy(self.least).low, accuracy(self.most).high
        return Estimate(self.value, min(low, self.value), max(high, self.value))

    def gain_over(self, baseline: "Scores", standard: Standard = ALONE) -> Estimate:
        worst = best = paired_gain(self.least, baseline.most, standard)
        if self.least is not self.most or baseline.least is not baseline.most:
            best = paired_gain(self.most, baseline.least, standard)
        return Estimate(self.value - baseline.value, worst.low, best.high)


def _groups(problems: Sequence[Attempt]) -> list[int]:
    """A label for each problem, which its near-duplicates share."""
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
