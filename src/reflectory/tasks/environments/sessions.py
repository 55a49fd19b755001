"""Playing one episode in a problem's environment."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.images.store import path_of
from reflectory.tasks.environments import hosting
from reflectory.tasks.environments.interface import StepResult, Task
from reflectory.tasks.environments.settings import Environment, environment_of
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.worker import LOADING_SECONDS, GradingFault, worker_for

_episodes = count()


class Session:
    """One episode. Given earlier actions, it continues from the state that they led to."""

    def __init__(self, problem: Problem, actions: Sequence[str] = ()) -> None:
        self.problem, self.environment = problem, environment_of(problem.environment)
        self.actions, self._episode = [*map(_action_in, actions)], next(_episodes)

    def step(self, reply: str) -> StepResult:
        """Raises GradingFault if the environment raises, hangs or dies."""
        self.actions.append(_action_in(reply))
        asked = {"task": task_of(self.problem), "episode": self._episode, "actions": self.actions}
        steps = len(self.actions) * (self.environment.max_calls if self.problem.tools else 1)
        seconds = self.environment.timeout_seconds * steps
        stored = self.problem.environment
        return StepResult(**_ask(self.environment, "act", seconds, environment=stored, **asked))

    def close(self) -> None:
        with suppress(GradingFault):
            _ask(self.environment, "close", 0, episode=self._episode)


def task_of(problem: Problem) -> Task:
    row = json.loads(problem.row) if problem.row else {}
    return {
        "question": problem.question,
        "answer": problem.answer,
        "row": row,
        "seed": problem.seed,
        "images": {image: str(path_of(image)) for image in problem.images},
    }


def describe(environment: Environment, task: Task | None = None) -> dict[str, Any]:
    """Its `tools`, and its `opening` message for this task."""
    try:
        asked = {"environment": environment.stored, "task": task}
        found: dict[str, Any] = _ask(environment, "describe", environment.timeout_seconds, **asked)
    except GradingFault as fault:
        extra = environment.name in ("textworld", "gymnasium") and "ModuleNotFound" in str(fault)
        advice = f" Try `pip install {environment.name}`." if extra else ""
        raise ReflectoryError(
            f"Cannot start the environment {environment.title}: {fault}.{advice}"
        ) from fault
    return found


def _action_in(reply: str) -> str:
    return visible_reply(reply).strip()


def _ask(settings: Environment, request: str, seconds: float, **arguments: Any) -> Any:
    if settings.is_ours:
        return hosting.serve(request, **arguments)
    worker = worker_for(f"{hosting.__name__}:serve")
    return worker.call(LOADING_SECONDS + seconds, request=request, **arguments)
