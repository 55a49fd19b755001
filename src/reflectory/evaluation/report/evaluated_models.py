"""A model or an arm with its responses, as the report takes it in."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.report.symptoms import History
from reflectory.evaluation.rivals.stored import RIVAL, read_prompts
from reflectory.evaluation.scores import Scores
from reflectory.tasks.measures import PREFERENCE, SCORE
from reflectory.tasks.problems import Attempt


@dataclass(frozen=True)
class EvaluatedModel:
    """A model, or an arm with all of its seeds."""

    name: str
    role: str  # "start", "teacher", "student" or "rival"
    responses: Sequence[Mapping[str, Sequence[Attempt]]]  # per seed, by benchmark
    method: str | None = None
    start: str | None = None
    histories: Mapping[str, History] = field(default_factory=dict)  # by run
    # The keys of its `cost` that take in the teachers, traces and mined data that it reads
    further_cost: Mapping[str, float] = field(default_factory=lambda: {"teachers_seconds": 0})
    cost_leaves_out: Sequence[str] = ()  # stages that used a model of unknown size
    tested_as: str | None = None  # the starting model that a named teacher is
    specimens: Sequence[Mapping[str, Any]] = ()  # a few rollouts of its first run
    extra_context: bool = False  # it is tested with more than the question in its prompt
    # By benchmark, as `sorted_judges` gives them
    judges: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)
    shared_teachers: Sequence[str] = ()  # of which one run served several of its own
    # A start with its best rival prompt. It lacks the benchmarks that have none, such as pairs.
    rival: "EvaluatedModel | None" = None
    prompts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # a rival's, described
    drifts: Sequence[Mapping[str, Any]] = ()  # of each run

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """By benchmark."""
        return {
            benchmark: Scores.of(*(run[benchmark] for run in self.responses))
            for benchmark in self.responses[0]
        }

    def attempts(self, benchmark: str) -> list[Attempt]:
        return [attempt for run in self.responses for attempt in run[benchmark]]

    def runs_on(self, benchmark: str) -> list[Sequence[Attempt]]:
        return [run[benchmark] for run in self.responses]

    def scored_on(self, benchmarks: Container[str]) -> "EvaluatedModel":
        """With the mean score as the measure of these benchmarks, for its rival too."""

        def scored(name: str, attempts: Sequence[Attempt]) -> Sequence[Attempt]:
            is_scored = name in benchmarks
            return [replace(a, measure=SCORE.name) for a in attempts] if is_scored else attempts

        runs = [{name: scored(name, run[name]) for name in run} for run in self.responses]
        return replace(self, responses=runs, rival=self.rival and self.rival.scored_on(benchmarks))

    def beside(self, other: "EvaluatedModel") -> "EvaluatedModel":
        """A trained teacher's preferences are relative to its start. As a start itself, it ties."""
        return self._tied if self.start and other.start == self.name else self

    @cached_property
    def _tied(self) -> "EvaluatedModel":
        def tie(attempt: Attempt) -> Attempt:
            if attempt.measure != PREFERENCE.name:
                return attempt
            return replace(attempt, response="", score=0.5, correct=False)

        runs = [{name: [*map(tie, run[name])] for name in run} for run in self.responses]
        return replace(self, responses=runs)


def read_rival(name: str, runs: Sequence[Path]) -> EvaluatedModel | None:
    """From the folders of a start's responses."""
    if not (prompts := read_prompts(runs[0])):
        return None
    responses = [read_responses(run / RIVAL) for run in runs]
    return EvaluatedModel(f"{name} with its rival prompt", "rival", responses, prompts=prompts)
