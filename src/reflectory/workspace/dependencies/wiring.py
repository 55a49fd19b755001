"""What each entry of a checked recipe reads. `inputs` runs this in a process of its own."""

import inspect
import sys
from itertools import product
from pathlib import Path
from typing import Any

from reflectory.methods.base import Method
from reflectory.settings import Settings
from reflectory.storage import write_json
from reflectory.workspace.commands import user_errors
from reflectory.workspace.config.checks import check_recipe
from reflectory.workspace.config.limits import length_limits
from reflectory.workspace.config.recipe import ORDER, Recipe
from reflectory.workspace.dependencies.fingerprints import code_hashes
from reflectory.workspace.dependencies.user_files import hashes_of, method_code


def wiring(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Layer -> entry -> the folders that it reads, by name, and the code of its methods."""

    def folders_of(entry: Settings, seed: int | None = None) -> dict[str, str]:
        return {alias: folder.as_posix() for alias, folder in recipe.reads(entry, seed).items()}

    def inputs_of(entry: Settings) -> dict[str, Any]:
        folders = folders_of(entry)
        methods = [block for _, block in entry.blocks() if isinstance(block, Method)]
        own_methods = method_code([{"name": method.name} for method in methods])
        files = [Path(inspect.getfile(type(m))) for m in methods if ".py:" not in m.name]
        # The user's own methods are followed too, for what they use of the library.
        files += (Path(path).expanduser() for path, _ in own_methods)
        return {"folders": folders, "code": code_hashes(*files), "files": hashes_of(own_methods)}

    layers = {
        layer: {name: inputs_of(entry) for name, entry in recipe.layer(layer).items()}
        for layer in ORDER[1:]
    }
    # Each seed has a plan of its own, so that a teacher's new seed leaves the others as they are.
    students = layers["students"]
    for (name, arm), seed in product(recipe.students.items(), sorted(recipe.seeds)):
        students[f"{name}-{seed}"] = students[name] | {"folders": folders_of(arm, seed)}
    # Each audit is planned by a stage of its own, so that a recipe without any has no such stage.
    for name, audit in recipe.audits.items():
        audited = {alias: folder.as_posix() for alias, folder in recipe.audited(audit).items()}
        layers[f"audits/{name}"] = {name: {"folders": folders_of(audit) | audited, "files": {}}}
    return layers


if __name__ == "__main__":
    with user_errors():
        checked = check_recipe()
        write_json(Path(sys.argv[1]), {"wiring": wiring(checked), "limits": length_limits(checked)})
