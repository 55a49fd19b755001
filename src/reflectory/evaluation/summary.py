"""From every model's responses to rows of results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reflectory.engine.model import TOKEN_COSTS
from reflectory.evaluation.benchmarks import pass_at_each_k, problem_scores
from reflectory.evaluation.changes import gain_where, misses_format
from reflectory.evaluation.reflections import summarise_reflections
from reflectory.evaluation.statistics import accuracy, paired_gain
from reflectory.evaluation.symptoms import History, symptoms
from reflectory.tasks.problems import UNFINISHED, Attempt, summarise


@dataclass(frozen=True)
class Subject:
    """A model, or an arm with all of its seeds."""

    name: str
    role: str  # "start", "teacher" or "student"
    responses: Sequence[Mapping[str, Sequence[Attempt]]]  # per seed, by benchmark
    method: str | None = None
    start: str | None = None
    histories: Mapping[str, History] = field(default_factory=dict)  # by run
    teachers_seconds: float = 0  # to make the teachers, traces and mined data that it reads
    tested_as: str | None = None  # the starting model that a named teacher is
    specimens: Sequence[Mapping[str, Any]] = ()  # a few rollouts of its first run
    extra_context: bool = False  # it is tested with more than the question in its prompt

    @cached_property
    def scores(self) -> dict[str, NDArray[np.float64]]:
        """[seeds, problems] for each benchmark."""
        return {
            benchmark: np.array([problem_scores(run[benchmark]) for run in self.responses])
            for benchmark in self.responses[0]
        }

    def attempts(self, benchmark: str) -> list[Attempt]:
        return [attempt for run in self.responses for attempt in run[benchmark]]


def result_rows(subjects: Sequence[Subject]) -> list[dict[str, Any]]:
    by_name = {subject.name: subject for subject in subjects}
    return [
        _row(subject, benchmark, by_name.get(subject.start or ""))
        for subject in subjects
        for benchmark in subject.responses[0]
    ]


def _row(subject: Subject, benchmark: str, start: Subject | None) -> dict[str, Any]:
    runs = [responses[benchmark] for responses in subject.responses]
    scores = subject.scores[benchmark]
    estimate, overall = accuracy(scores), summarise(subject.attempts(benchmark))
    rates = [pass_at_each_k(attempts) for attempts in runs]
    row = {
        "name": subject.name,
        "role": subject.role,
        "benchmark": benchmark,
        "accuracy": estimate.value,
        "low": estimate.low,
        "high": estimate.high,
        "score": overall.get("score", estimate.value),
        "grading_faults": overall["grading_faults"],
        "truncated": overall["truncated"],
        "length": overall["length"],
        "seeds": len(runs),
        "runs": list(subject.histories) or [subject.tested_as or subject.name],
        "problems": len(scores[0]),
        "samples": max(rates[0]),
        "pass_at": {str(k): fmean(rate[k] for rate in rates) for k in rates[0]},
    }
    if any(attempt.candidates for attempt in subject.attempts(benchmark)):
        row["reflection"] = summarise_reflections(subject.attempts(benchmark))
    if "turns" in overall:
        row["episodes"] = {key: overall[key] for key in ("turns", "invalid_actions", *UNFINISHED)}
    if start is None:
        return row
    gain = paired_gain(scores, start.scores[benchmark])
    both = start.attempts(benchmark), subject.attempts(benchmark)
    cost = {
        name: fmean(sum(step.get(name, 0) for step in run) for run in subject.histories.values())
        for name in ("seconds", *TOKEN_COSTS)
    }
    return row | {
        "method": subject.method,
        "start": start.name,
        "extra_context": subject.extra_context,
        "gain": gain.value,
        "gain_low": gain.low,
        "gain_high": gain.high,
        "gain_where_truncated": gain_where(lambda attempt: attempt.truncated, *both),
        "gain_where_format_missed": gain_where(misses_format, *both),
        "symptoms": symptoms([*subject.histories.values()]),
        "cost": cost | {"teachers_seconds": subject.teachers_seconds},
    }
