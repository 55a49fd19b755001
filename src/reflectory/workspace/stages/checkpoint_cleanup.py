"""Checkpoints of stages that have succeeded.

A result is safe only once DVC has cached it, some time after its stage has ended. So a stage only
marks its checkpoints, and a later one deletes them.
"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from reflectory.storage import write_text
from reflectory.workspace import layout

MARK = "finished"


def mark_finished(folder: Path, record_hash: str) -> None:
    if folder.exists():
        write_text(folder / MARK, record_hash)


def spent_checkpoints() -> Iterator[Path]:
    for mark in sorted(layout.checkpoints().glob(f"*/*/{MARK}")):
        with suppress(OSError):  # a stage alongside may have got there first
            if mark.read_bytes() in layout.LOCK.read_bytes():
                yield mark.parent


def delete_spent_checkpoints() -> None:
    for folder in spent_checkpoints():
        # Manifests go first, so that a kill midway leaves none that names a missing file.
        for manifest in folder.glob("step-*.json"):
            manifest.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.parent.rmdir()
