"""What DVC knows about a workspace. The only module that uses DVC as a library."""

import json
import os
import subprocess
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from reflectory.errors import ReflectoryError
from reflectory.workspace.commands import tool, tool_environment


def open_repo(root: Path = Path()) -> Any:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        return Repo(os.fspath(root.resolve()), _wait_for_lock=True)
    except DvcException as error:
        raise ReflectoryError(f"DVC cannot open {root.resolve()}: {error}") from error


_kept_open = cache(open_repo)


def dvc_hash(path: Path, afresh: bool = False) -> str:
    """The hash that dvc.lock would hold. Unless `afresh`, DVC's memory of it is trusted."""
    from dvc_data.hashfile.build import build
    from dvc_data.hashfile.db import HashFileDB

    repo = _kept_open(Path.cwd())
    store = HashFileDB(repo.fs, repo.cache.local.path) if afresh else repo.cache.local
    location = os.fspath(path.expanduser().resolve())
    measure = partial(build, store, location, repo.fs, "md5", dry_run=True)
    _, found, content = measure(ignore=repo.dvcignore)
    if found.nfiles == 0:  # a user's folder in a place that DVC ignores, such as sweeps/
        _, _, content = measure()
    return str(content.hash_info.value)


def cache_listing(folder: Path) -> str:
    """Let DVC find a part of an output by the part's own hash, which is returned."""
    from dvc_data.hashfile.build import build
    from dvc_data.hashfile.db import add_update_tree

    repo, location = _kept_open(Path.cwd()), os.fspath(folder.resolve())
    store = repo.cache.local
    listing: Any = build(store, location, repo.fs, "md5", dry_run=True, ignore=repo.dvcignore)[2]
    listing.digest()  # a dry run keeps no copy of the listing
    return str(add_update_tree(store, listing).hash_info.value)


def tracked_files(folder: Path) -> list[Path]:
    """Those that its hash covers, and so none that the user saved there and DVC ignores."""
    repo = _kept_open(Path.cwd())
    found = repo.dvcignore.find(repo.fs, os.fspath(folder.resolve()))
    return sorted(folder / Path(file).relative_to(folder.resolve()) for file in found)


def cache_path(content_hash: str) -> Path:
    return Path(_kept_open(Path.cwd()).cache.local.oid_to_path(content_hash))


def cached_files(folder_hash: str) -> dict[Path, str] | None:
    """The hash of each file in a folder that DVC has cached."""
    listing = cache_path(folder_hash)
    if not listing.exists():
        return None
    return {Path(file["relpath"]): file["md5"] for file in json.loads(listing.read_bytes())}


def forget_ignore_rules() -> None:
    """For a process that has changed .dvcignore."""
    _kept_open.cache_clear()


def copy_from_commit(root: Path, commit: str, path: Path, target: Path) -> None:
    """A stage's output as that commit's dvc.lock has it, from the cache or the remote."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        DVCFileSystem(os.fspath(root), rev=commit).get(path.as_posix(), os.fspath(target), True)
    except (DvcException, FileNotFoundError) as error:
        raise ReflectoryError(f"Cannot read {path} at {commit} in {root}: {error}") from error


def restore_missing_outputs(root: Path) -> None:
    """From the cache, as dvc.lock has them. DVC deletes a stage's outputs before it runs it, and
    leaves them deleted if the stage fails."""
    from dvc.exceptions import DvcException

    with suppress(DvcException, ReflectoryError), open_repo(root) as repo:
        if missing := [out.fs_path for out in repo.index.outs if out.hash_info and not out.exists]:
            repo.checkout(missing, allow_missing=True)


def stage_definitions() -> dict[str, Any]:
    """dvc.yaml with its loops unrolled."""
    return dict(_resolver().resolve()["stages"])


def stage_definition(name: str) -> dict[str, Any]:
    """One of those, without unrolling the others."""
    return dict(_resolver().resolve_one(name)[name])


def _resolver() -> Any:
    """Unlike DVC's own stages, this never reads dvc.lock, which a stage that runs alongside may be
    halfway through writing."""
    from dvc.dvcfile import ProjectFile

    return ProjectFile(_kept_open(Path.cwd()), "dvc.yaml").resolver


def declared_outputs(definition: dict[str, Any]) -> list[str]:
    """In a stage that the user added, an output may be a map from its path to its options."""
    listed = (out for kind in ("outs", "metrics", "plots") for out in definition.get(kind, []))
    return [out if isinstance(out, str) else next(iter(out)) for out in listed]


def stage_graph(root: Path) -> dict[str, tuple[list[str], int]]:
    """Each stage, after those that it waits for: their names, and how many GPUs it wants."""
    import networkx
    from dvc.exceptions import DvcException

    try:
        with open_repo(root) as repo:
            graph = repo.index.graph  # edges point upstream
    except DvcException as error:
        raise ReflectoryError(f"DVC cannot read the pipeline: {error}") from error
    return {
        stage.addressing.rpartition(":")[2]: (
            [one.addressing.rpartition(":")[2] for one in graph.successors(stage) if one.cmd],
            (stage.meta or {}).get("gpus", 0),
        )
        for stage in networkx.dfs_postorder_nodes(graph)
        if stage.cmd  # the others are files that the user gave to `dvc add`
    }


def stale_stages() -> list[str]:
    """The stages that make a result, and have not run on today's params, files and code."""
    from dvc.exceptions import DvcException

    # DVC sees most edits only through the files that this stage writes.
    refresh = [*tool("dvc"), "repro", "--quiet", "inputs"]
    if subprocess.run(refresh, stdout=subprocess.DEVNULL, env=tool_environment()).returncode:
        raise ReflectoryError("The `inputs` stage failed. `dvc repro` shows why.")
    try:
        with open_repo() as repo:
            return sorted(repo.status().keys() - {"inputs", "track"})
    except DvcException as error:
        raise ReflectoryError(f"DVC cannot read the pipeline: {error}") from error


def clear_stale_path_locks(root: Path) -> None:
    """After a crash, DVC's lock file can be empty or name a reused process id, and blocks it."""
    path = root / ".dvc" / "tmp" / "rwlock"
    with open_repo(root).lock:
        try:
            locks = json.loads(path.read_text())
            readers = [holder for holders in locks.get("read", {}).values() for holder in holders]
            holders = [*readers, *locks.get("write", {}).values()]
        except (OSError, ValueError):
            holders = []
        if not any(is_dvc(holder["pid"]) for holder in holders):
            path.unlink(missing_ok=True)


def is_dvc(pid: int) -> bool:
    """Whether this process is a `dvc` command that has not ended."""
    try:
        return any(Path(word).name == "dvc" for word in psutil.Process(pid).cmdline())
    except psutil.Error:
        return False
