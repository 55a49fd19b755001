"""A model's graded attempts at the training problems."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from reflectory.endpoints import Endpoint
from reflectory.engine.attempts import as_attempt, attempt_problems
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.rewards import assign_rewards
from reflectory.errors import ReflectoryError
from reflectory.mining.writers import TextGenerator, play_hosted
from reflectory.progress import note_counts
from reflectory.settings import Domains, Names, Settings
from reflectory.storage import write_json
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import UNFINISHED, Attempt, Problem, of_domains, summarise

ATTEMPTS = "attempts.parquet"
PROBLEMS = "problems.parquet"
# Worked examples to imitate. Traces and mined entries that have some keep them under this name.
DEMONSTRATIONS = "demonstrations.parquet"

TracesName = Annotated[str, Names("traces")]


class Trace(Settings):
    """A model's graded attempts at training problems."""

    model: TextGenerator
    """What makes the attempts: the name of a model or a teacher, or an endpoint."""
    problems: PositiveInt | None = None
    """How many training problems to attempt. By default, all of them are attempted."""
    domains: Domains = ()
    """If any domains are listed, only their problems are attempted."""
    samples: PositiveInt = 1
    """The number of attempts at each problem."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the attempts are sampled."""
    seed: int = 0
    """The random seed for sampling the attempts."""

    def asked_of(self, problems: Sequence[Problem]) -> list[Problem]:
        """The problem of each attempt."""
        chosen = of_domains(problems, self.domains)[: self.problems]
        return [problem for problem in chosen for _ in range(self.samples)]

    def run(self, problems: Sequence[Problem], resources: Resources, out: Path) -> dict[str, float]:
        asked = self.asked_of(problems)
        if isinstance(self.model, str):
            with resources.generating(self.model) as generator:
                attempts = attempt_problems(generator, asked, self.sampling, self.seed, "Tracing")
        else:
            task = asked, self.sampling, self.seed, "Tracing"
            attempts = hosted_attempts(self.model, resources, *task)
        return write_traces(out, asked, attempts, {"attempts": len(attempts)})


def hosted_attempts(
    endpoint: Endpoint,
    resources: Resources,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None,
) -> list[Attempt]:
    made = assign_rewards(play_hosted(endpoint, resources, problems, sampling, seed, label))
    return [replace(as_attempt(one), tokens=one.hosted_tokens) for one in made]


def write_traces(
    out: Path, problems: Sequence[Problem], attempts: Sequence[Attempt], counts: Mapping[str, int]
) -> dict[str, float]:
    """`problems` has one entry for each attempt. Returns the metrics."""
    write_table(out / ATTEMPTS, Attempt, attempts)
    write_table(out / PROBLEMS, Problem, [*{problem.id: problem for problem in problems}.values()])
    # Where there is no answer to check against, any finished attempt is worth imitating.
    usable = [
        replace(problem, solution=attempt.response, dialogue=attempt.dialogue)
        for problem, attempt in zip(problems, attempts, strict=True)
        if attempt.correct or (attempt.correct is None and attempt.answer is None)
        if not attempt.truncated and (attempt.correct or attempt.ending not in UNFINISHED)
    ]
    write_table(out / DEMONSTRATIONS, Problem, usable)
    write_counts(out, counts)
    return {**summarise(attempts), **counts}


def write_counts(out: Path, counts: Mapping[str, int]) -> None:
    """What an entry of `traces` or `mined` kept and dropped."""
    write_json(out / "counts.json", {"counts": counts})
    note_counts(counts)


def read_attempts(folder: Path) -> list[Attempt]:
    return read_table(folder / ATTEMPTS, Attempt)


def attempts_by_problem(folder: Path) -> list[tuple[Problem, list[Attempt]]]:
    """For miners that work on single answers."""
    found = {p.id: (p, list[Attempt]()) for p in read_table(folder / PROBLEMS, Problem)}
    for attempt in read_attempts(folder):
        if attempt.dialogue:
            raise ReflectoryError(f"'{folder.name}' holds episodes, and this needs single answers.")
        found[attempt.problem_id][1].append(attempt)
    return [*found.values()]
