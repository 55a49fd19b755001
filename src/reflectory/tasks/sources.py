"""Where problems come from: files, the Hub or a generator."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from reflectory.settings import require_one_of
from reflectory.tasks import gym
from reflectory.tasks.arithmetic import generate_problems
from reflectory.tasks.chains import Chains
from reflectory.tasks.grading.graders import Grader
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.reading.layouts import Entry

MAX_GENERATED = 200_000

# DVC cannot address an entry whose name has a dot or an @, and a hyphen separates arm from seed.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,63}$")]


class Source(DataFiles):
    generator: Literal["arithmetic"] | None = None
    chains: Chains | None = None
    """The lab's task."""
    reasoning_gym: str | None = None
    """The name of one of its tasks."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """That task's settings."""
    problems: PositiveInt | None = None
    """How many to generate, or to take at random from the data."""
    max_operations: Literal[1, 2] = 2
    """The most arithmetic steps that a generated problem takes."""
    domain: str | None = None
    """The tag of its problems; by default, its name."""
    weight: PositiveFloat | None = None
    """Its share of the training prompts, against the other sources' weights."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        require_one_of(self, "generator", "chains", "reasoning_gym", "file", "hub")
        if not (self.file or self.hub) and not 0 < (self.problems or 0) <= MAX_GENERATED:
            raise ValueError(f"a generator needs `problems`, at most {MAX_GENERATED:,}")
        if not self.reasoning_gym and (self.options or self.grader.name == "reasoning_gym"):
            raise ValueError("`options` and that grader are for a task of `reasoning_gym`")
        return self

    @property
    def chosen_grader(self) -> Grader:
        if "grader" in self.model_fields_set or not (self.reasoning_gym or self.chains):
            return self.grader
        return Grader(name="reasoning_gym" if self.reasoning_gym else "exact")

    def load(self, seed: int, for_test: bool) -> list[Entry]:
        count = self.problems or 0
        if self.reasoning_gym:
            if self.chosen_grader.name == "reasoning_gym":
                gym.require_harmless_scoring(self.reasoning_gym)
            return gym.generate(self.reasoning_gym, self.options, count, seed, for_test)
        if self.chains:
            made = self.chains.generate(count, seed, for_test)
        elif self.generator:
            made = generate_problems(count, seed, for_test, self.max_operations)
        else:
            return self.entries("test" if for_test else "train")
        numbered = enumerate(made, 1)
        return [Entry(f"problem {n}", p.question, p.answer, p.solution) for n, p in numbered]
