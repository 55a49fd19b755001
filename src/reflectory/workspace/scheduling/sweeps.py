"""A grid of params overrides, each point in a workspace of its own that shares DVC's cache."""

import itertools
import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from reflectory.errors import ReflectoryError
from reflectory.workspace import layout
from reflectory.workspace.commands import tool, tool_environment
from reflectory.workspace.config.params import read_params
from reflectory.workspace.config.validation import validated_recipe
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.dependencies.user_files import judge_paths, named_paths, user_files
from reflectory.workspace.dvc_repo import open_repo
from reflectory.workspace.scaffold import copy_managed_files

MAX_POINTS = 256


def lay_out_sweep(name: str, grid: Mapping[str, Sequence[Any]]) -> dict[Path, dict[str, Any]]:
    """Each point's folder and overrides. Every point is validated before any is made."""
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise ReflectoryError(f"A sweep's name may hold a-z, 0-9, _ and -, unlike '{name}'.")
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_POINTS + 1))
    if not grid or not 0 < len(combinations) <= MAX_POINTS:
        raise ReflectoryError(f"The grid must make between 1 and {MAX_POINTS} points.")
    points = [dict(zip(grid, values, strict=True)) for values in combinations]
    recipes = [overridden(read_params(), point) for point in points]
    for params in recipes:
        validated_recipe(params)
    folders = [(layout.SWEEPS / name / digest(point)[:8]).resolve() for point in points]
    for folder, params in zip(folders, recipes, strict=True):
        _make_workspace(folder, params)
    return dict(zip(folders, points, strict=True))


def overridden(params: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    # The round trip undoes YAML's aliases, so that changing one arm leaves the others alone.
    changed: dict[str, Any] = json.loads(json.dumps(params))
    for key, value in overrides.items():
        *parents, last = key.split(".")
        if key.partition(".")[0] == "shared":
            raise ReflectoryError(f"Cannot sweep '{key}': name the key in the arm that uses it.")
        block: Any = changed
        try:
            for part in parents:
                if part == "method" and isinstance(block[part], str):
                    block[part] = {"name": block[part]}
                block = block[int(part)] if isinstance(block, list) else block[part]
            block[int(last) if isinstance(block, list) else last] = value
        except (LookupError, TypeError, ValueError) as error:
            raise ReflectoryError(f"Cannot set '{key}': params.yaml has no such block.") from error
    return changed


def _make_workspace(folder: Path, params: dict[str, Any]) -> None:
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    copy_managed_files(Path(), folder)
    shutil.copyfile(".dvc/config", folder / ".dvc" / "config")
    with open_repo() as repo:
        cache = repo.cache.local_cache_dir
    local = f'[core]\n    no_scm = true\n[cache]\n    dir = """{cache}"""\n'
    (folder / ".dvc" / "config.local").write_text(local, encoding="utf-8")
    _make_reachable(folder, params)
    YAML().dump(params, folder / layout.PARAMS)
    if layout.LOCK.exists() and not (folder / layout.LOCK).exists():
        # Results that were pulled are in the cache, but only the lock file says whose they are.
        shutil.copyfile(layout.LOCK, folder / layout.LOCK)
        checkout = [*tool("dvc"), "checkout", "--allow-missing"]
        subprocess.run(checkout, cwd=folder, env=tool_environment(), capture_output=True)


def _make_reachable(folder: Path, params: dict[str, Any]) -> None:
    """A link keeps a path as written. Another would be a change of params, and rerun stages."""
    for path in map(Path, itertools.chain(*user_files(params).values())):
        link = folder / path
        if (
            _can_be_linked(path)
            and link.parent.resolve().is_relative_to(folder)
            and link.is_symlink()
        ):
            link.unlink()  # what it led to may have moved
        if _can_be_linked(path) and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    for block, key in (*named_paths(params), *judge_paths(params)):
        if not _can_be_linked(Path(block[key])) and block[key][0] != "~":
            block[key] = str(Path(block[key]).absolute())


def _can_be_linked(path: Path) -> bool:
    outside = path.expanduser().is_absolute() or ".." in path.parts
    return not outside and path.parts[0] != layout.SWEEPS.name
