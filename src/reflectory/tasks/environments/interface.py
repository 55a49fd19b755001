"""What an environment is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from reflectory.tasks.numbers import without_rounding_error

Task = dict[str, Any]  # question, answer, row, seed, and the file of each image by its reference


@dataclass(frozen=True)
class StepResult:
    """What one action led to. A user's `step` returns these as a dict, or the observation alone."""

    observation: str = ""
    done: bool = False
    # The episode's score so far, from 0 to 1. Without one at the end, the last action is graded.
    reward: float | None = None
    invalid: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.observation, str):
            raise TypeError(f"an observation must be text, not {self.observation!r:.60}")
        if self.reward is not None:
            if not 0 <= (reward := float(without_rounding_error(self.reward))) <= 1:
                raise ValueError(f"a reward must be from 0 to 1, not {self.reward!r}")
            object.__setattr__(self, "reward", reward)


class Env(Protocol):
    """One is made for each episode. The same task and actions must give the same results."""

    def reset(self, task: Task) -> str | None:
        """The first message. It is used only where the task is a seed, with no question yet."""

    def step(self, action: str) -> StepResult | dict[str, Any] | str: ...


def transcript(dialogue: Sequence[str]) -> str:
    """A dialogue is actions and observations in turn."""
    return "\n".join(f"> {text}" if n % 2 else text for n, text in enumerate(dialogue) if text)
