"""The `data` block of params."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from reflectory.settings import Settings
from reflectory.tasks.data.sources import Name, Source
from reflectory.tasks.data.splits import HELD_OUT


class DataSettings(Settings):
    """The problems to train and to test on."""

    train: dict[Name, Source] = Field(default_factory=dict)
    """The sources of training problems, each under a name of your choice."""
    test: dict[Name, Source] = Field(default_factory=dict)
    """The sources of test problems. Each one is reported as a benchmark under its name."""
    validation_problems: NonNegativeInt = 0
    """The number of training problems that are set aside for validation."""
    held_out_problems: NonNegativeInt = 0
    """The number of training problems that are set aside as a further benchmark, named
    `held_out`."""
    seed: int = 0
    """The random seed for generating problems and for splitting them."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.test and not self.held_out_problems:
            raise ValueError("there is nothing to test on: set `test` or `held_out_problems`")
        if self.held_out_problems and HELD_OUT in self.test:
            raise ValueError(f"the benchmark name '{HELD_OUT}' is taken by `held_out_problems`")
        if len({source.weight is None for source in self.train.values()}) > 1:
            raise ValueError("give a `weight` to every training source, or to none")
        if any(source.weight for source in self.test.values()):
            raise ValueError("only training sources have a `weight`")
        return self
