"""What every strategy is, and how one is stored beside a model."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator

from reflectory.endpoints import Endpoint
from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import POLICY, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import AnyMethod, Method, Untrained, all_methods
from reflectory.methods.solving import Solver, Writer, solve_all
from reflectory.mining.writers import play_hosted
from reflectory.seeding import derive_seed
from reflectory.settings import parse
from reflectory.storage import read_json, write_json
from reflectory.tasks.problems import Attempt, Problem

STRATEGY = "strategy.json"


class Strategy(Untrained):
    """A method that trains nothing, and makes several calls to a model for one reply."""

    plays_episodes: ClassVar[bool] = False

    @abstractmethod
    async def solve(self, solver: Solver) -> None:
        """Work on one problem. The last reply that is passed to `solver.keep` is the final one."""

    def prepared(self, problems: list[Problem], resources: Resources) -> Self:
        """With any mined data that it names taken in, for these training problems."""
        return self

    def write_decoding_assets(
        self, folder: Path, model: LanguageModel, problems: list[Problem], resources: Resources
    ) -> None:
        write_json(folder / STRATEGY, {"method": self.prepared(problems, resources).model_dump()})

    def attempts(
        self,
        write: Writer,
        problems: Sequence[Problem],
        sampling: Sampling,
        seed: int,
        label: str | None = None,
    ) -> list[Attempt]:
        return solve_all(self.solve, write, problems, sampling, seed, label)


def _is_a_strategy(method: Method) -> Method:
    if not isinstance(method, Strategy):
        known = (name for name, kind in all_methods().items() if issubclass(kind, Strategy))
        raise ValueError(f"{method.name} is no strategy. These are: {', '.join(known)}")
    return method


AnyStrategy = Annotated[AnyMethod, AfterValidator(_is_a_strategy)]


@dataclass(frozen=True)
class StoredStrategy:
    """The strategy of an arm's run."""

    strategy: Strategy
    run_seed: int = 0

    def seed(self, of_the_test: int) -> int:
        """An arm's seeds train nothing, and so would be copies unless they sampled differently."""
        return derive_seed(of_the_test, self.run_seed) if self.run_seed else of_the_test

    @classmethod
    def beside(cls, folder: Path, is_trusted: bool = False) -> Self | None:
        """A folder may come from anyone, so it can name a Python file only if it `is_trusted`."""
        if not (folder / STRATEGY).exists():
            return None
        stored = read_json(folder / STRATEGY)
        name = stored["method"]["name"]
        if not is_trusted and name not in all_methods():
            raise ReflectoryError(
                f"{folder} answers with the strategy {name}, which is not built in, and no code is "
                "run on a model folder's word. Give it to `reflectory.evaluate` as `strategy`."
            )
        strategy = parse(AnyStrategy, stored["method"], "method", folder / STRATEGY)
        return cls(strategy, stored.get("seed", 0))


def note_beside(folder: Path, **facts: Any) -> None:
    """Add to a stored strategy, if the folder has one."""
    if (folder / STRATEGY).exists():
        write_json(folder / STRATEGY, read_json(folder / STRATEGY) | facts)


def local_writer(generator: Generator) -> Writer:
    return partial(generate, generator)


def hosted_writer(endpoint: Endpoint, resources: Resources) -> Writer:
    def write(
        requests: Sequence[Request], sampling: Sampling, seed: int, label: str | None
    ) -> list[Trajectory]:
        asked = [replace(r.problem, question=str(r.message_for(POLICY))) for r in requests]
        return play_hosted(endpoint, resources, asked, sampling, seed, label)

    return write
