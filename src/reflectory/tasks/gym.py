"""Problems from reasoning-gym."""

import ast
import inspect
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from reflectory.errors import ReflectoryError, suggest
from reflectory.progress import progress
from reflectory.seeding import derive_seed
from reflectory.tasks.reading.entries import Entry

_RUNS_TEXT = {"eval", "exec", "parse_expr", "sympify"}


def _task(name: str) -> tuple[Any, Any]:
    """Its class, and that of its options."""
    try:
        from reasoning_gym.factory import DATASETS
    except ImportError:
        raise ReflectoryError(
            "This source needs a further package: pip install reasoning-gym"
        ) from None
    tasks = DATASETS.keys() - {"composite"}  # several sources do its job
    if name not in tasks:
        raise ReflectoryError(f"reasoning-gym has no task '{name}'. {suggest(name, tasks)}")
    return DATASETS[name]  # type: ignore[no-any-return]


def configured_task(name: str, options: Mapping[str, Any], **fixed: int) -> Any:
    kind, config = _task(name)
    known = {field.name for field in fields(config)} - {"seed", "size"}
    for key in options.keys() - known:
        raise ReflectoryError(f"The task {name} has no option '{key}'. {suggest(key, known)}")
    try:
        return kind(config=config(**options, **fixed))
    except (AssertionError, TypeError, ValueError) as error:
        raise ReflectoryError(f"The task {name} refuses its options: {error}.") from error


def generate(
    name: str, options: Mapping[str, Any], count: int, seed: int, for_test: bool
) -> list[Entry]:
    # Item n has the seed plus n, so neighbouring seeds would give nearly the same problems.
    dataset = configured_task(name, options, size=count, seed=derive_seed(seed, for_test) % 2**31)
    entries = []
    with progress(f"Generating {name}", count) as advance:
        for number, item in enumerate(dataset, 1):
            row = json.dumps({**item, "task": name, "options": options}, default=_as_json)
            answer = "" if item["answer"] is None else str(item["answer"])
            entries.append(Entry(f"problem {number}", item["question"].strip(), answer, row=row))
            advance(1)
    return entries


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def require_harmless_scoring(name: str) -> None:
    """Some tasks score a reply by running it as Python."""
    module = inspect.getmodule(_task(name)[0].score_answer)
    assert module
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    reached, pending = set(), ["score_answer"]
    while pending:
        if (called := pending.pop()) not in reached:
            reached.add(called)
            inner = (
                n for function in functions if function.name == called for n in ast.walk(function)
            )
            pending += [getattr(node, "id", "") or getattr(node, "attr", "") for node in inner]
    if (reached - {function.name for function in functions}) & _RUNS_TEXT:
        raise ReflectoryError(
            f"The task {name} scores a reply by running it as code, which Reflectory never does. "
            "Give its source a `grader`: `exact`, `math` or a function of your own."
        )
