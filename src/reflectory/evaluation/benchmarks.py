"""Running a model on the test sets, and scoring what it wrote."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from reflectory.engine.attempts import as_attempt, roll_out
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.variants import Variant
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.evaluation.reflections import with_reflections
from reflectory.evaluation.statistics import pass_at_k
from reflectory.methods.asking import LocalWriter, Writer
from reflectory.methods.strategy import StoredStrategy
from reflectory.mining.heuristics import Heuristics
from reflectory.tables import read_table, write_table
from reflectory.tasks.measures import ACCURACY, measure_of, parts_of
from reflectory.tasks.model_calls import paid_for
from reflectory.tasks.problems import Attempt, Problem, by_problem, summarise


class Evaluation(Sampling):
    """How every model is tested."""

    max_new_tokens: PositiveInt = 512
    """The most tokens in a reply. One that is cut off counts as wrong, so leave enough room for
    the starting model's replies too."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. At 0, decoding is greedy."""
    samples: PositiveInt = 1
    """How many replies are drawn for each problem. It is the k of avg@k, and the largest k for
    which pass@k is reported."""
    seed: int = 0
    """The random seed for sampling the replies."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("greedy samples are all alike: set a temperature, or `samples: 1`")
        return self

    def run(
        self,
        generator: Generator,
        benchmarks: Mapping[str, Sequence[Problem]],
        out: Path,
        heuristics: Heuristics | None = None,
        variant: Variant | None = None,
        strategy: StoredStrategy | None = None,
    ) -> dict[str, float]:
        """Test the model on each benchmark, store its replies in `out`, and return the metrics."""
        metrics: dict[str, float] = {}
        for name, problems in benchmarks.items():
            label = f"Evaluating {out.name} on {name}"
            attempts = self.attempts(generator, problems, label, heuristics, variant, strategy)
            if measure_of(attempts) is ACCURACY:  # only then is a candidate right or wrong
                asked = [problem for problem in problems for _ in range(self.samples)]
                attempts = with_reflections(attempts, asked, generator.chat)
            metrics |= store_responses(out, name, attempts)
        return metrics

    def attempts(
        self,
        generator: Generator,
        problems: Sequence[Problem],
        label: str | None = None,
        heuristics: Heuristics | None = None,
        variant: Variant | None = None,
        strategy: StoredStrategy | None = None,
    ) -> list[Attempt]:
        """`samples` graded replies to each problem. `reflectory.evaluate` calls this too."""
        if strategy:
            return self.by_strategy(LocalWriter(generator), problems, strategy, label)
        requests = list(map(Request, problems))
        if heuristics:
            requests = list(map(heuristics.shown_with, requests))
        return self.answers(generator, requests, label, variant)

    def by_strategy(
        self, write: Writer, problems: Sequence[Problem], own: StoredStrategy, label: str | None
    ) -> list[Attempt]:
        repeated = [problem for problem in problems for _ in range(self.samples)]
        return own.strategy.attempts(write, repeated, self, own.seed(self.seed), label)

    def answers(
        self,
        generator: Generator,
        requests: Sequence[Request],
        label: str | None = None,
        variant: Variant | None = None,
    ) -> list[Attempt]:
        """As `attempts`, for problems that are shown in a way of their own."""
        repeated = [request for request in requests for _ in range(self.samples)]
        hook = None
        if variant:
            if not isinstance(generator, LocalGenerator):
                raise ReflectoryError("A decoding variant needs `backend: local`.")
            hook = variant(generator.model)
        made = roll_out(generator, repeated, self, self.seed, label, hook)
        return list(map(as_attempt, made))


def store_responses(out: Path, benchmark: str, attempts: Sequence[Attempt]) -> dict[str, float]:
    """Returns the metrics, as a stage logs them."""
    write_table(out / f"{benchmark}.parquet", Attempt, attempts)
    return {f"test/{benchmark}/{key}": value for key, value in metrics_of(attempts).items()}


def metrics_of(attempts: Sequence[Attempt]) -> dict[str, float]:
    return figures(attempts) | {f"pass_at_{k}": v for k, v in pass_at_each_k(attempts).items()}


def read_responses(folder: Path) -> dict[str, list[Attempt]]:
    return {path.stem: read_table(path, Attempt) for path in sorted(folder.glob("*.parquet"))}


def graded(attempts: Sequence[Attempt]) -> list[Attempt]:
    """A reply that the grader failed on is neither right nor wrong."""
    return [attempt for attempt in attempts if not attempt.grading_fault]


def figures(attempts: Sequence[Attempt]) -> dict[str, float]:
    """Measures and rewards are over the replies that could be graded, and the rest over all."""
    measures = ACCURACY, measure_of(attempts), *parts_of(attempts).values()
    means = {measure.name: measure.mean(attempts) for measure in measures}
    spent = [sum(call.tokens for call in paid_for(a.calls)) for a in attempts if a.calls]
    of_strategy = {"tokens_of_all_calls": fmean(spent)} if spent else {}
    return {"score": means["accuracy"]} | summarise(attempts) | means | of_strategy


def pass_at_each_k(attempts: Sequence[Attempt]) -> dict[int, float]:
    """pass@k for the powers of two up to the number of samples, and for that number."""
    samples = len(in_order(attempts)[0])
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    counts = [(len(t), sum(bool(a.correct) for a in t)) for t in in_order(graded(attempts))]
    return {
        k: fmean([pass_at_k(tries, right, min(k, tries)) for tries, right in counts] or [0])
        for k in sizes
    }


def in_order(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    """By problem, in order of id, so that any two models' lists pair up."""
    return [tries for _, tries in sorted(by_problem(attempts).items())]
