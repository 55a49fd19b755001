"""What DVC's cache holds for no recipe, commit, experiment, sweep or registered model."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import cached_files, open_repo

SMALL_BYTES = 1_000_000


@dataclass(frozen=True)
class Garbage:
    name: str
    files: list[Path]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def cache_garbage(repo: Any, registered: set[str]) -> list[Garbage]:
    """Every unused file, under the name of a result that it belongs to."""
    store, used = repo.cache.local, _used_anywhere(repo) | registered
    used |= {part for oid in registered for part in (cached_files(oid) or {}).values()}
    unused = {oid: Path(store.oid_to_path(oid)) for oid in sorted({*store.all()} - used)}
    garbage = []
    for path, oid in _known_outputs(repo):
        if oid in unused and not any(
            map(Path(path).is_relative_to, (layout.PLANS, layout.RECORDS))
        ):
            made = datetime.fromtimestamp(unused[oid].stat().st_mtime)
            inside = (cached_files(oid) or {}).values() if oid.endswith(".dir") else ()
            files = [unused.pop(part) for part in (oid, *inside) if part in unused]
            garbage.append(Garbage(f"{path} of {made:%Y-%m-%d %H:%M}", files))
    small = [file for file in unused.values() if file.stat().st_size < SMALL_BYTES]
    large = sorted({*unused.values()} - {*small})
    garbage += (Garbage(f"the file {file.parent.name}{file.name}", [file]) for file in large)
    rest = Garbage(f"{len(small):,} small files, such as old plans and records", small)
    return garbage + [rest] * bool(small)


def _known_outputs(repo: Any) -> Iterator[tuple[str, str]]:
    """The path and hash of each output that the run cache or dvc.lock remembers."""
    read = YAML(typ="safe").load
    runs = Path(repo.stage_cache.cache_dir).glob("*/*/*")
    stages = [read(run) for run in runs if run.suffix != ".tmp"]
    stages += read(layout.LOCK)["stages"].values() if layout.LOCK.exists() else []
    outputs = (out for stage in filter(None, stages) for out in stage.get("outs", []))
    yield from sorted({(out["path"], out["md5"]) for out in outputs if "md5" in out})


def _used_anywhere(repo: Any) -> set[str]:
    # It would warn of each output that each commit has no result for, and so bury the list.
    logging.getLogger("dvc.output").setLevel(logging.ERROR)
    versioned = not repo.config["core"].get("no_scm") and not repo.scm.no_commits
    # DVC's own gc would look for commits in the sweeps too, which have none.
    used = _used(repo, all_commits=versioned, all_experiments=versioned)
    for point in layout.SWEEPS.glob("*/*/.dvc"):
        with open_repo(point.parent) as sweep:
            used |= _used(sweep)
    return used


def _used(repo: Any, **revisions: bool) -> set[str]:
    by_remote = repo.used_objs(force=True, **revisions)
    return {item.value for items in by_remote.values() for item in items}
