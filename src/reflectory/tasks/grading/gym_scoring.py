"""A reasoning-gym task's own scoring. It runs in a worker."""

import json
from functools import cache
from typing import Any

import reasoning_gym  # noqa: F401  # it takes seconds, which must not count against the first call

from reflectory.tasks.gym import configured_task, require_harmless_scoring


def score(final_answer: str, row: dict[str, Any]) -> float:
    return float(_scorer(row["task"], json.dumps(row["options"]))(final_answer, row))


@cache
def _scorer(name: str, options: str) -> Any:
    require_harmless_scoring(name)
    return configured_task(name, json.loads(options)).score_answer
