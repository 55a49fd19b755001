"""Where worlds live. Each is known by its actions so far, so one that was lost is replayed."""

import signal
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from reflectory.tasks.environments.interface import Env, Outcome, Task
from reflectory.tasks.environments.settings import environment_of

# By episode: the world, and how many actions it has taken.
_live: dict[int, tuple[Env, int]] = {}


def serve(request: str, **arguments: Any) -> Any:
    handlers: dict[str, Any] = {"describe": _describe, "act": _act, "close": _close}
    return handlers[request](**arguments)


def _describe(environment: str, task: Task | None) -> dict[str, Any]:
    world = environment_of(environment).new_world()
    _start_clock(environment)
    opening = world.reset(task) if task else None
    _release(world)
    return {"opening": opening, "tools": getattr(world, "tools", [])}


def _act(environment: str, task: Task, episode: int, actions: list[str]) -> dict[str, Any]:
    """The outcome of the last action."""
    if episode not in _live:
        world = environment_of(environment).new_world()
        _start_clock(environment)
        world.reset(task)
        _live[episode] = world, 0
    world, taken = _live[episode]
    for action in actions[taken:]:
        _start_clock(environment)
        told = world.step(action)
    _live[episode] = world, len(actions)
    if not isinstance(told, Outcome):
        told = Outcome(**told) if isinstance(told, dict) else Outcome(told)
    return asdict(told)


def _close(episode: int) -> None:
    if episode in _live:
        _release(_live.pop(episode)[0])


def _release(world: Env) -> None:
    with suppress(Exception):  # most have no `close`, and a failure there changes no outcome
        world.close()  # type: ignore[attr-defined]


def _start_clock(environment: str) -> None:
    """The alarm ends the worker. Loading and making a world are on the worker's longer clock."""
    if not (settings := environment_of(environment)).is_ours:
        signal.setitimer(signal.ITIMER_REAL, settings.timeout_seconds)
