"""The `rivals_from` and `rivals` arguments of a call from Python."""

from collections.abc import Mapping
from typing import Any

from reflectory.engine.generation.generator import Generator
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.rivals.choice import Choice, Rivals
from reflectory.runs.grading import Grading
from reflectory.runs.problems import Problems, left_out
from reflectory.settings import parse
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.problems import Problem


class RivalSearch:
    """It checks the arguments at once, before any model is loaded."""

    def __init__(
        self,
        rows: Problems | None,
        keys: Mapping[str, Any] | None,
        grading: Grading,
        tested: list[Problem],
    ) -> None:
        if keys is not None and rows is None:
            raise ReflectoryError("`rivals` needs `rivals_from`: the training problems.")
        if rows is not None and tested[0].is_ranked:
            raise ReflectoryError("Pairs and thumbs have no rival, unless `reward` is given.")
        self.settings: Rivals = parse(Rivals, {} if keys is None else keys, "", "`rivals`")
        self.tested = tested
        self.train = [] if rows is None else _untested(grading.read(rows, "rivals_from"), tested)

    def best(
        self, generator: Generator, evaluation: Evaluation, measure: str | None
    ) -> Choice | None:
        tested = {"these problems": self.tested} if self.train else {}
        choices = self.settings.choose(generator, evaluation, tested, self.train, (), measure)
        return next(iter(choices.values()), None)


def _untested(train: list[Problem], tested: list[Problem]) -> list[Problem]:
    """A copy of a test problem among the examples would give its answer away."""
    guard = TestProblems(tested)
    guard.expect_problems(train)
    objections = [guard.objection_to(problem) for problem in train]
    faults = [(why, repr(at_stake.question[:60])) for why, at_stake in filter(None, objections)]
    left_out(faults, len(train), "rivals_from")
    return [problem for problem, found in zip(train, objections, strict=True) if not found]
