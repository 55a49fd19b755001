"""Copying a folder that a stage once wrote, by its DVC hash."""

import shutil
from contextlib import suppress
from pathlib import Path

from dvc.exceptions import DvcException
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.tree import Tree

from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import dvc_hash, open_repo, tracked_files


def copy_by_hash(path: Path, wanted: str, target: Path) -> bool:
    """From the workspace, DVC's cache or its remote. Return whether any of them had it."""
    if not layout.PARAMS.is_file():
        return False
    if path.is_dir() and dvc_hash(path) == wanted:
        for file in tracked_files(path):
            _copy(file, target / file.relative_to(path))
        return True
    with open_repo() as repo:
        cache, listing = repo.cache.local, HashInfo("md5", wanted)

        def have(hashes: list[HashInfo]) -> bool:
            if missing := [one for one in hashes if not cache.exists(one.value)]:
                with suppress(DvcException, OSError):  # there may be no remote, or it may lack them
                    repo.cloud.pull(missing)
            return all(cache.exists(one.value) for one in hashes)

        if not have([listing]):
            return False
        files = {target.joinpath(*key): one for key, _, one in Tree.load(cache, listing)}
        if not have([*files.values()]):
            return False
        for file, one in files.items():
            _copy(Path(cache.oid_to_path(one.value)), file)
    return True


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
