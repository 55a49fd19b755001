"""Hashes of the files and folders that a stage reads."""

import os
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from reflectory.storage import write_text
from reflectory.workspace import layout
from reflectory.workspace.dependencies.fingerprints import digest, syntax_hash, syntax_tree
from reflectory.workspace.dvc_repo import dvc_hash

# Some file systems keep times to two seconds, so a file this new could change unnoticed.
SETTLING_SECONDS = 2


class Detail(IntEnum):
    """How much of a file bears on results. Each takes in those before it."""

    SYNTAX = 0
    DOCSTRINGS = 1
    BYTES = 2

    @classmethod
    def of(cls, file_hash: str) -> "Detail":
        return cls[file_hash.rpartition(":")[0].upper() or "BYTES"]


def file_hash(name: str, detail: Detail = Detail.BYTES) -> str:
    """DVC's hash of the bytes, or one of the code that starts with the name of its detail."""
    path = Path(name).expanduser()
    if detail < Detail.BYTES and (tree := syntax_tree(path.read_bytes())):
        return f"{detail.name.lower()}:{syntax_hash(tree, detail is Detail.DOCSTRINGS)}"
    return dvc_hash(path) if layout.is_output(path) else _users_hash(path)


def has_settled(stat: os.stat_result) -> bool:
    return time.time() - stat.st_ctime > SETTLING_SECONDS


def _users_hash(path: Path) -> str:
    """DVC trusts a file's size and modification time, and both can survive an edit. The time of
    its last change of any kind cannot be set back, so a hash is remembered by that."""
    inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
    stats = {file.resolve(): file.stat() for file in (path, *inside) if file.exists()}
    stamp = {str(f): (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats.items()}
    remembered = layout.local_state() / "hashes" / digest([str(path.resolve()), stamp])
    if remembered.exists():
        return remembered.read_text(encoding="utf-8")
    settled = all(map(has_settled, stats.values()))
    found = dvc_hash(path, afresh=True)
    if settled:
        with suppress(OSError):  # it only saves time
            write_text(remembered, found)
    return found
