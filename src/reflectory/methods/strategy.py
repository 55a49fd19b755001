"""What every strategy is, and how one is stored beside a model."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator

from reflectory.endpoints import Endpoint
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.methods.asking import LocalWriter, Writer, hosted_writer
from reflectory.methods.base import AnyMethod, Method, Untrained, all_methods
from reflectory.methods.solver import Solver
from reflectory.methods.solving import solve_all
from reflectory.seeding import derive_seed
from reflectory.settings import parse
from reflectory.storage import read_json, write_json
from reflectory.tasks.problems import Attempt, Problem

STRATEGY = "strategy.json"


@dataclass(frozen=True)
class Preparation:
    """What a strategy may learn from before it is used. It has no test problem."""

    problems: list[Problem]
    resources: Resources
    model: Generator | Endpoint
    seed: int

    @property
    def generator(self) -> Generator | None:
        return None if isinstance(self.model, Endpoint) else self.model

    @property
    def write(self) -> Writer:
        if isinstance(self.model, Endpoint):
            return hosted_writer(self.model, self.resources)
        return LocalWriter(self.model)


class Strategy(Untrained):
    """A method that trains nothing, and makes several calls to a model for one reply."""

    plays_episodes: ClassVar[bool] = False
    needs_episodes: ClassVar[bool] = False

    @property
    def most_calls(self) -> int:
        """For estimates: the most calls for a reply or, in an episode, for each turn."""
        return 1

    @abstractmethod
    async def solve(self, solver: Solver) -> None:
        """Work on one problem. The last reply that is passed to `solver.keep` is the final one."""

    @property
    def needs_training_problems(self) -> bool:
        return any(self.references())

    def prepared(self, given: Preparation) -> Self:
        return self

    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        ready = self.prepared(Preparation(problems, resources, LocalGenerator(model), seed))
        ready.store(folder, resources, seed)

    def store(self, folder: Path, resources: Resources, seed: int = 0) -> None:
        """Save it beside a model, with all else that it needs."""
        write_json(folder / STRATEGY, {"method": self.model_dump(), "seed": seed})

    def opened(self, folder: Path, resources: Resources) -> Self:
        """Ready for use, after its settings were read from this folder."""
        return self

    def refusal(self, is_an_episode: bool) -> str | None:
        if is_an_episode and not self.plays_episodes:
            return f"{self.name} is for single answers, and cannot play episodes."
        if self.needs_episodes and not is_an_episode:
            return f"{self.name} is for episodes, so its problems need an `environment`."
        return None

    def attempts(
        self,
        write: Writer,
        problems: Sequence[Problem],
        sampling: Sampling,
        seed: int,
        label: str | None = None,
    ) -> list[Attempt]:
        for refusal in filter(None, (self.refusal(bool(p.environment)) for p in problems)):
            raise ReflectoryError(refusal)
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
    def beside(cls, folder: Path, resources: Resources, is_trusted: bool = False) -> Self | None:
        """A folder may come from anyone, so it can name code or a server only if `is_trusted`."""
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
        if not is_trusted and any(isinstance(one, Endpoint) for _, one in strategy.blocks()):
            raise ReflectoryError(
                f"{folder} answers through an endpoint, and no question or key is sent anywhere on "
                f"a model folder's word. Give {name} to `reflectory.evaluate` as `strategy`."
            )
        return cls(strategy.opened(folder, resources), stored.get("seed", 0))


def note_code(folder: Path, code: str) -> None:
    """Add a hash of its code to a stored strategy, if the folder has one."""
    if (folder / STRATEGY).exists():
        write_json(folder / STRATEGY, read_json(folder / STRATEGY) | {"code": code})
