"""What every audit is given, and what it gives back."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.variants import variant_beside
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.statistics import ERROR_RATE, Estimate, Standard, Table, paired_gain
from reflectory.methods.strategy import StoredStrategy
from reflectory.mining.heuristics import Heuristics
from reflectory.seeding import derive_seed
from reflectory.settings import Settings
from reflectory.tasks.measures import Measure
from reflectory.tasks.problems import Attempt, Problem

AIDED = "Not audited: it is tested with a strategy, a decoding variant or retrieved heuristics."


@dataclass(frozen=True)
class AuditFinding:
    """One row of an audit's table."""

    model: str
    compares: str
    result: str  # the estimate in words, or why there is none
    is_found: bool = False  # whether chance is ruled out, for all of the audit's rows at once
    value: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    remark: str = ""
    example: tuple[str, ...] = ()  # a question, the start's reply and the arm's


@dataclass(frozen=True)
class Difference:
    """A finding whose interval has to wait until it is known how many there are."""

    model: str
    compares: str
    estimate: Callable[[Standard], Estimate]
    measure: Measure
    remark: str = ""


def paired(
    ours: ArrayLike, theirs: ArrayLike, span: float, groups: ArrayLike | None = None
) -> Callable[[Standard], Estimate]:
    """Of the same runs under two conditions, each as [runs, problems].

    The difference is taken first, so that a run's overall level does not count as noise.
    """
    differences = np.subtract(ours, theirs)
    none = np.zeros(differences.shape[-1])
    return partial(paired_gain, Table(differences, groups), Table(none, groups), span=span)


def all_at_once(rows: Sequence[Difference | AuditFinding]) -> list[AuditFinding]:
    """With Bonferroni's correction."""
    standard = Standard(ERROR_RATE / max(sum(isinstance(row, Difference) for row in rows), 1))

    def settled(row: Difference) -> AuditFinding:
        found = row.estimate(standard)
        ends = found.value, found.low, found.high
        result = f"{row.measure.difference(*ends)} {row.measure.unit}"
        is_found = found.low > 0 or found.high < 0
        return AuditFinding(row.model, row.compares, result, is_found, *ends, remark=row.remark)

    return [settled(row) if isinstance(row, Difference) else row for row in rows]


@dataclass(frozen=True)
class Subject:
    """An arm or a start, with the folder of each of its runs."""

    name: str
    runs: Sequence[Path]
    start: str | None = None


@dataclass(frozen=True)
class Auditing:
    subjects: Sequence[Subject]  # each start comes before its arms
    resources: Resources
    evaluation: Evaluation
    benchmarks: Mapping[str, Sequence[Problem]]

    def generator(self, subject: Subject, run: Path) -> LocalGenerator:
        return LocalGenerator(self.resources.frozen(run, subject.name))

    def has_aids(self, run: Path) -> bool:
        """Whether it is tested with more than its weights."""
        return any([Heuristics.beside(run), variant_beside(run), self._strategy(run)])

    def attempts(self, subject: Subject, run: Path, problems: Sequence[Problem]) -> list[Attempt]:
        """Exactly as in its test, with `evaluation.samples` replies to each problem in a row."""
        aids = Heuristics.beside(run), variant_beside(run), self._strategy(run)
        label = f"Auditing {subject.name}"
        return self.evaluation.attempts(self.generator(subject, run), problems, label, *aids)

    def test_problems(self, benchmark: str | None) -> list[Problem]:
        """In an order that is random, and the same for every model."""
        chosen = [benchmark] if benchmark else self.benchmarks
        problems = {problem.id: problem for name in chosen for problem in self.benchmarks[name]}
        return sorted(problems.values(), key=lambda problem: derive_seed("audit", problem.id))

    def _strategy(self, run: Path) -> StoredStrategy | None:
        return StoredStrategy.beside(run, self.resources, is_trusted=True)  # from these params


class Audit(Settings):
    """The keys of every audit."""

    arms: tuple[str, ...] = ()
    """The students to audit, each with its start. By default, all are."""

    @abstractmethod
    def run(self, given: Auditing) -> list[AuditFinding]: ...


def require_some(problems: Sequence[Problem], least: int, kind: str) -> None:
    if len(problems) < least:
        raise ReflectoryError(f"This audit needs at least {least} {kind}, and has {len(problems)}.")
