"""What `reflectory check` can tell about a source whose answers are labels."""

import re
from collections.abc import Sequence

from reflectory.progress import note
from reflectory.tasks.labels import labels_by_source
from reflectory.tasks.problems import Problem
from reflectory.workspace.config.lengths import Lengths
from reflectory.workspace.config.limits import length_limits
from reflectory.workspace.config.recipe import Recipe


def check_labels(recipe: Recipe, key: str, problems: Sequence[Problem]) -> None:
    """`key` is the source's, as in data.train.NAME."""
    for labels in labels_by_source(problems).values():
        plan = length_limits(recipe)
        # The other tokenizers are left to curation, which learns or downloads them.
        known = [name for name, model in recipe.models.items() if not (model.config or model.shape)]
        plan["short_replies"] = [one for one in plan["short_replies"] if one["model"] in known]
        Lengths(plan).require_room_for_labels({key.split(".")[1]: problems})

        prompt = _plain(f"{recipe.chat.system} {problems[0].earlier} {problems[0].question}")
        if unnamed := sorted(label for label in labels if _plain(label) not in prompt):
            note(
                f"{key}: the prompt does not name {len(unnamed):,} of its {len(labels):,} labels, "
                f"such as {unnamed[0]!r}. Unless each question makes them plain, list them in "
                "`chat.system`."
            )


def _plain(text: str) -> str:
    return re.sub(r"[\s_?.-]+", " ", text.casefold()).strip()
