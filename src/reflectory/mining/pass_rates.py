"""Training problems of the right difficulty, by a model's measured pass rate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

from pydantic import Field, model_validator

from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.mining.traces import TracesName, read_attempts
from reflectory.settings import Settings
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Problem, by_problem

PASS_RATES = "pass_rates.parquet"


@dataclass(frozen=True)
class PassRate:
    problem_id: str
    question: str
    attempts: int
    pass_rate: float
    kept: bool


class PassRates(Settings):
    """Measures each problem's pass rate, and keeps the problems of middling difficulty."""

    kind: Literal["pass_rates"]
    traces: TracesName
    """The entry of `traces` to measure. It needs several attempts at each problem."""
    at_least: float = Field(default=0.01, ge=0, le=1)
    """Problems whose pass rate is below this are dropped as too hard."""
    at_most: float = Field(default=0.99, ge=0, le=1)
    """Problems whose pass rate is above this are dropped as too easy."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.at_least > self.at_most:
            raise ValueError("`at_least` is above `at_most`")
        return self

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        traced = read_attempts(resources.folder(self.traces))
        attempts_at = by_problem(attempt for attempt in traced if attempt.has_verdict)
        counts, rows = Counter(kept=0), []
        for key, attempts in attempts_at.items():
            rate = fmean(bool(attempt.correct) for attempt in attempts)
            kept = self.at_least <= rate <= self.at_most
            reason = "too_hard" if rate < self.at_least else "too_easy"
            counts["kept" if kept else f"dropped/{reason}"] += 1
            rows.append(PassRate(key, attempts[0].question, len(attempts), rate, kept))
        write_table(out / PASS_RATES, PassRate, rows)
        return counts


def measured_rates(folder: Path) -> dict[str, float]:
    """By problem id."""
    return {row.problem_id: row.pass_rate for row in read_table(folder / PASS_RATES, PassRate)}


def kept_problems(problems: Sequence[Problem], folder: Path) -> list[Problem]:
    kept = {row.problem_id for row in read_table(folder / PASS_RATES, PassRate) if row.kept}
    if not (chosen := [problem for problem in problems if problem.id in kept]):
        raise ReflectoryError(
            f"'{folder.name}' kept no training problem. See its counts.json, and widen its range "
            "or trace more samples."
        )
    return chosen
