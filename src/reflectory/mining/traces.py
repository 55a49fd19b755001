"""A model's graded attempts at the training problems."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from reflectory.engine.resources import Resources
from reflectory.engine.sampler import Sampling, attempt_problems
from reflectory.settings import ModelName, Names, Settings
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Attempt, Problem, summarise

ATTEMPTS = "attempts.parquet"
# Worked examples to imitate. Traces and mined entries that have some keep them under this name.
DEMONSTRATIONS = "demonstrations.parquet"

TracesName = Annotated[str, Names("traces")]


class Trace(Settings):
    model: ModelName
    problems: PositiveInt | None = None
    """How many training problems to attempt; all by default."""
    samples: PositiveInt = 1
    sampling: Sampling = Field(default_factory=Sampling)
    seed: int = 0

    def run(self, problems: Sequence[Problem], resources: Resources, out: Path) -> dict[str, float]:
        chosen = {problem.id: problem for problem in problems[: self.problems]}
        model = resources.model(self.model)
        attempts = attempt_problems(
            model, list(chosen.values()), self.samples, self.sampling, self.seed, "Tracing"
        )
        write_table(out / ATTEMPTS, Attempt, attempts)
        usable = [
            Problem(a.question, a.answer, a.response, chosen[a.problem_id].domain)
            for a in attempts
            if not a.truncated and a.correct is not False
        ]
        write_table(out / DEMONSTRATIONS, Problem, usable)
        return summarise(attempts)


def read_attempts(folder: Path) -> list[Attempt]:
    return read_table(folder / ATTEMPTS, Attempt)
