"""Entries that were made from a student which the same run has since trained again.

DVC cannot order a starting model after a student, so such an entry is one `dvc repro` behind.
"""

from pathlib import Path

from reflectory.storage import read_json
from reflectory.workspace import layout
from reflectory.workspace.config.recipe import ORDER, Recipe
from reflectory.workspace.dvc_repo import dvc_hash

OUTDATED = (
    "These were made from an earlier version of a model that has just been trained again, and are "
    "left out until you run `dvc repro` once more: {}."
)


def outdated_entries(recipe: Recipe) -> list[str]:
    found: list[str] = []
    for name in recipe.models:
        for path, copied in read_json(layout.INPUTS / f"files/models/{name}.json")["files"].items():
            folder, later = Path(path), _made_from(name, recipe)
            # A student that goes on from its own last result would never be up to date.
            is_watched = layout.is_output(folder) and layout.entry_of(folder) not in later
            if is_watched and folder.exists() and dvc_hash(folder) != copied:
                found += later
    return [*dict.fromkeys(found)]


def without(names: list[str], recipe: Recipe) -> Recipe:
    kept = {
        layer: {name: entry for name, entry in recipe.layer(layer).items() if name not in names}
        for layer in ORDER
    }
    kept["audits"] = {
        name: audit
        for name, audit in recipe.audits.items()
        if {*names}.isdisjoint(audit.arms or recipe.students)
    }
    return recipe.model_copy(update=kept)


def _made_from(model: str, recipe: Recipe) -> list[str]:
    """The model, and every entry that reads it, directly or through others."""
    names = [model]
    for layer in ORDER[1:]:
        for name, entry in recipe.layer(layer).items():
            if any(reference.name in names for reference in entry.references()):
                names.append(name)
    return names
