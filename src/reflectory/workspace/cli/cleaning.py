"""Freeing disk: what the current recipe, git's commits and the sweeps no longer use."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from reflectory.errors import ReflectoryError
from reflectory.storage import atomic_write
from reflectory.training.finished_runs import SET_ASIDE
from reflectory.workspace import layout
from reflectory.workspace.cli.estimates import readable
from reflectory.workspace.config.params import read_params
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.dependencies.stage_inputs import Inputs, essential
from reflectory.workspace.dependencies.user_files import user_files
from reflectory.workspace.dvc_repo import (
    clear_stale_path_locks,
    declared_outputs,
    dvc_hash,
    open_repo,
    stage_definitions,
)
from reflectory.workspace.outputs.additions import additions_to
from reflectory.workspace.outputs.cache_garbage import Garbage, cache_garbage
from reflectory.workspace.outputs.spares import spare_of
from reflectory.workspace.stages.checkpoint_cleanup import Mark, holding_if_idle, is_cached
from reflectory.workspace.tracking.records import Record, record_path
from reflectory.workspace.tracking.registry import registered_hashes


def clean_workspace(dry_run: bool) -> None:
    load_recipe()  # with broken params, everything would look unused
    definitions = stage_definitions()
    for root in (Path(), *(dvc.parent for dvc in layout.SWEEPS.glob("*/*/.dvc"))):
        clear_stale_path_locks(root)
        if (root / ".dvc/tmp/rwlock").exists():
            raise ReflectoryError("A stage is running in this workspace. Clean when it has ended.")
    free_before = shutil.disk_usage(".").free
    removing, moving = ("Would remove", "Would move") if dry_run else ("Removing", "Moving")
    outputs = _unused_outputs(definitions)
    for path in _named_by_params(outputs):
        print(f"{path} stays, because {layout.PARAMS} reads from it.")
        del outputs[path]
    for added in [a for path, stage in outputs.items() for a in additions_to(path, stage)]:
        print(f"{moving} your {added.path} to {layout.KEPT}/")
        if not dry_run:
            added.protect()
    for path in [*_unneeded_checkpoints(definitions), *outputs]:
        print(f"{removing} {os.path.relpath(path)}")
        if not dry_run:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with open_repo() as repo, repo.lock:
        for garbage in _garbage_in_own_cache(repo):
            print(f"{removing} from DVC's cache: {garbage.name} ({readable(garbage.size)})")
            for file in [] if dry_run else garbage.files:
                file.unlink()
                spare_of(file.parent.name + file.name).unlink(missing_ok=True)
    if not dry_run:
        _forget_removed_stages(definitions)
        print(f"Freed {readable(max(shutil.disk_usage('.').free - free_before, 0))}.")


def _unneeded_checkpoints(definitions: dict[str, Any]) -> Iterator[Path]:
    """All but those of training that the recipe as it stands has yet to finish."""
    for folder in sorted(layout.checkpoints().glob("*/*")):
        definition = definitions.get(folder.parent.name)
        with holding_if_idle(folder) as is_idle:
            is_unneeded = is_idle and not (definition and _may_be_resumed(folder, definition))
        if is_unneeded:
            yield folder


def _may_be_resumed(folder: Path, definition: dict[str, Any]) -> bool:
    mark, record = Mark.at(folder), record_path(folder.parent.name)
    if mark and is_cached(mark.record_hash):
        return False
    try:
        inputs = Inputs.declared(definition)
    except ReflectoryError:
        return True  # there is no telling until the stages above it have run
    # The plans are those of the last run, and params.yaml may have been edited since.
    inputs = replace(inputs, params={key: essential(inputs.recipe, key) for key in inputs.params})
    if folder.name.removesuffix(SET_ASIDE) != inputs.checkpoint_key():
        return False
    if mark:  # DVC may have been killed before it had cached the result
        return mark.fingerprint == inputs.fingerprint()
    is_current = record.exists() and Record.load(record).fingerprint == inputs.fingerprint()
    return not (is_current and is_cached(dvc_hash(record)))


def _unused_outputs(definitions: dict[str, Any]) -> dict[Path, str]:
    """Each with the stage that wrote it."""
    used = {Path(path) for stage in definitions.values() for path in declared_outputs(stage)}
    folders = [*layout.LAYERS.values(), layout.STUDENTS]
    folders += [layout.AUDITS, layout.PROBES, layout.RESPONSES]
    # Only what DVC recorded as an output: a user's own files in these folders are not ours.
    recorded = {
        Path(out["path"]): name
        for name, stage in _read_lock()["stages"].items()
        for out in stage.get("outs", [])
    }
    return {
        path: recorded[path]
        for path in sorted(recorded.keys() - used)
        if path.exists() and (path.parent in folders or path.is_relative_to(layout.RECORDS))
    }


def _named_by_params(outputs: Iterable[Path]) -> list[Path]:
    """As when a model starts from the `folder` of an arm that has since left the recipe."""
    names = chain(*user_files(read_params()).values())
    read = [Path(name).expanduser().resolve() for name in names]
    return [out for out in outputs if any(path.is_relative_to(out.resolve()) for path in read)]


def _read_lock() -> Any:
    return YAML().load(layout.LOCK) if layout.LOCK.exists() else {"stages": {}}


def _forget_removed_stages(definitions: dict[str, Any]) -> None:
    lock = _read_lock()
    if removed := lock["stages"].keys() - definitions.keys():
        for name in removed:
            del lock["stages"][name]
        with atomic_write(layout.LOCK) as scratch:
            YAML().dump(lock, scratch)


def _garbage_in_own_cache(repo: Any) -> list[Garbage]:
    if not Path(repo.cache.local_cache_dir).resolve().is_relative_to(Path.cwd()):
        print("DVC's cache is outside this workspace and may be shared, so it is left alone.")
        return []
    try:
        registered = registered_hashes()
    except ReflectoryError as error:
        print(f"DVC's cache is left alone, as it may hold registered models. {error}")
        return []
    return cache_garbage(repo, registered)
