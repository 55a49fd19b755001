"""How fast to ask each judge. Curated problems do not say, so that changing it reruns nothing."""

from typing import Any

from reflectory.tasks.grading.graders import IN_USE, AnyGrader
from reflectory.workspace.config.params import parse


def use_recipes_judges(params: dict[str, Any]) -> None:
    for split in ("train", "test"):
        for name, source in params["data"].get(split, {}).items():
            if isinstance(given := source.get("grader"), dict) and given.get("endpoint"):
                judge = parse(AnyGrader, given, f"data.{split}.{name}.grader")
                IN_USE[judge.stored] = judge
