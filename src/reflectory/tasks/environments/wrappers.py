"""Other libraries' text environments."""

from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue, PositiveFloat

from reflectory.settings import Settings
from reflectory.tasks.environments.interface import StepResult, Task
from reflectory.tasks.worker import load_target


class Gymnasium(Settings):
    """The `options` of the environment `gymnasium`."""

    make: str
    """The id of a registered Gymnasium environment, or `FILE.py:NAME` of a class or function that
    makes one."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """The keyword arguments with which the environment is made."""
    best_return: PositiveFloat = 1
    """The sum of rewards that counts as a full success. An episode's sum is divided by it."""


class GymnasiumEnv:
    def __init__(self, settings: Gymnasium) -> None:
        self.best, self.total = settings.best_return, 0.0
        arguments: dict[str, Any] = settings.arguments
        if ".py:" in settings.make:
            self.inner = load_target(settings.make)(**arguments)
        else:
            import gymnasium

            self.inner = gymnasium.make(settings.make, **arguments)

    def reset(self, task: Task) -> Any:
        return self.inner.reset(seed=task["seed"])[0]

    def step(self, action: str) -> StepResult:
        observation, reward, terminated, truncated, details = self.inner.step(action)
        self.total += float(reward)
        score, invalid = min(max(self.total / self.best, 0), 1), bool(details.get("invalid"))
        return StepResult(observation, bool(terminated or truncated), score, invalid)

    def close(self) -> None:
        getattr(self.inner, "close", lambda: None)()


class TextWorld(Settings):
    """The `options` of the environment `textworld`."""

    games: str
    """A glob pattern for `.z8` games from `tw-make`. Each needs its `.json` file beside it."""


class TextWorldEnv:
    def reset(self, task: Task) -> str:
        import textworld

        wanted = {"admissible_commands", "objective", "description", "won", "max_score"}
        infos = textworld.EnvInfos(**dict.fromkeys(wanted, True))
        self.game = textworld.start(str(Path(task["row"]["game"]).expanduser()), infos)
        self.state = self.game.reset()
        return f"{self.state.objective}\n\n{_tidied(self.state.description)}\n\n{self._choices()}"

    def step(self, action: str) -> StepResult:
        command = " ".join(action.casefold().strip(" .>\n").rpartition("\n")[2].split())
        # Nothing else reaches the interpreter, whose own commands can write files.
        if command not in map(str.casefold, self.state.admissible_commands):
            return StepResult(f"You cannot do that. {self._choices()}", invalid=True)
        self.state, score, done = self.game.step(command)
        reward = 1 if self.state.won else min(max(score / (self.state.max_score or 1), 0), 0.99)
        observation = _tidied(self.state.feedback.rpartition("\n>")[0] or self.state.feedback)
        return StepResult(
            observation if done else f"{observation}\n\n{self._choices()}", done, reward
        )

    def close(self) -> None:
        self.game.close()

    def _choices(self) -> str:
        return f"Reply with one of: {'; '.join(self.state.admissible_commands)}"


def _tidied(text: str) -> str:
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())
