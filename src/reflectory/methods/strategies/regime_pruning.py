"""Pruning by latent regimes: finishing only the promising beginnings (arXiv:2607.18532).

    sample `samples` beginnings                                       `RegimePruning.pruning`
    promise = the mean success of the regimes that its steps are in   `RegimeMap.promise`
    finish the more promising half, and take their majority vote      `RegimePruning.solve`

A regime is a state of a switching model, fitted to hidden states at the ends of reasoning steps.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.reasoning_steps import continue_generation
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.asking import Ask, LocalWriter, Writer
from reflectory.methods.solver import Solver
from reflectory.methods.strategies.majority_vote import winner
from reflectory.methods.strategy import Preparation, Strategy
from reflectory.mining.regimes import RegimeMap
from reflectory.seeding import derive_seed
from reflectory.settings import Names
from reflectory.tasks.problems import Attempt, Problem


class RegimePruning(Strategy):
    """It begins several replies, finishes those whose hidden states promise most, and votes."""

    paper: ClassVar[str] = "arXiv:2607.18532"
    steers_decoding: ClassVar[bool] = True

    name: str = "regime_pruning"
    regimes: Annotated[str, Names("regimes")]
    """The entry of `mined`, of kind `regimes`. It must come from the same model."""
    samples: int = Field(default=8, ge=2)
    """The number of replies that are begun. Half of them are finished."""
    prefix_tokens: PositiveInt = 128
    """The length of a beginning. It should hold several steps."""
    temperature: PositiveFloat = 0.7
    """The temperature at which the replies are sampled, whatever the test's own is."""
    _map: RegimeMap = PrivateAttr()

    @property
    def most_calls(self) -> int:
        return self.samples

    def prepared(self, given: Preparation) -> Self:
        return self.opened(given.resources.folder(self.regimes), given.resources)

    def store(self, folder: Path, resources: Resources, seed: int = 0) -> None:
        super().store(folder, resources, seed)
        self._map.save(folder)

    def opened(self, folder: Path, resources: Resources) -> Self:
        ready = self.model_copy()
        ready._map = RegimeMap.read(folder)
        return ready

    def attempts(
        self,
        write: Writer,
        problems: Sequence[Problem],
        sampling: Sampling,
        seed: int,
        label: str | None = None,
    ) -> list[Attempt]:
        if not isinstance(write, LocalWriter) or not isinstance(write.generator, LocalGenerator):
            raise ReflectoryError(f"{self.name} reads hidden states, so it needs a local model.")
        if write.generator.model.config.hidden_size != len(self._map.embedding.mean):
            raise ReflectoryError(f"'{self.regimes}' was mined from a model of another shape.")
        return super().attempts(
            partial(self.pruning, write.generator), problems, sampling, seed, label
        )

    async def solve(self, solver: Solver) -> None:
        replies = await solver.sample("candidate", self.samples, self.temperature)
        solver.keep(winner(solver.by_answer(replies), len(replies)) or replies[0])

    def pruning(
        self,
        generator: LocalGenerator,
        asks: Sequence[Ask],
        sampling: Sampling,
        seed: int,
        label: str | None,
    ) -> list[Trajectory]:
        """A reply that is pruned stays cut off, and so has no vote."""
        brief = sampling.model_copy(
            update={"max_new_tokens": min(self.prefix_tokens, sampling.max_new_tokens)}
        )
        made, chosen = LocalWriter(generator)(asks, brief, seed, label), []
        read = partial(self._map.reading.at_step_ends, generator.model)
        for first in range(0, len(made), self.samples):
            rows = sorted(
                range(first, first + self.samples), key=lambda n: -self._map.promise(read(made[n]))
            )
            chosen += [
                row for row in rows[: self.samples // 2] if made[row].ending is Ending.TRUNCATED
            ]
        if chosen and brief != sampling:
            longer = continue_generation(
                generator, [made[n] for n in chosen], sampling, derive_seed(seed, "rest"), label
            )
            for row, whole in zip(chosen, longer, strict=True):
                made[row] = whole
        return made
