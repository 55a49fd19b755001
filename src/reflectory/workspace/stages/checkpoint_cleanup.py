"""Which checkpoints of a workspace are kept.

A stage's folder is `.checkpoints/STAGE/KEY`, where the key covers all of its inputs except the
length of training. A result is safe only once DVC has cached it, some time after its stage has
ended. So a stage only marks its folder, and a later one frees whatever is of no further use.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from reflectory.storage import write_text
from reflectory.training.finished_runs import (
    FINISHED,
    FINISHED_GB,
    OVER_THE_LIMIT,
    SET_ASIDE,
    delete_run,
    free_state,
)
from reflectory.workspace import layout
from reflectory.workspace.config.params import read_params

MARK = "finished"
IN_A_SWEEP = "the points of a sweep keep no state"  # or each would take up to the whole limit


@dataclass(frozen=True)
class Mark:
    """Says which execution of a stage finished with the checkpoints in a folder."""

    record_hash: str
    fingerprint: str

    @classmethod
    def at(cls, folder: Path) -> "Mark | None":
        with suppress(OSError):  # also if a stage alongside has just deleted it
            record_hash, _, fingerprint = (folder / MARK).read_text("utf-8").partition(" ")
            return cls(record_hash, fingerprint)
        return None


def is_cached(record_hash: str) -> bool:
    return layout.LOCK.exists() and record_hash.encode() in layout.LOCK.read_bytes()


def reopen(folder: Path, fingerprint: str) -> None:
    """As a stage starts. One that repeats a cached result was forced to, so it trains anew."""
    if mark := Mark.at(folder):
        with holding_if_idle(folder) as is_idle:
            if is_idle and mark.fingerprint == fingerprint and is_cached(mark.record_hash):
                delete_run(folder)
                delete_run(folder.with_name(folder.name + SET_ASIDE))
        (folder / MARK).unlink(missing_ok=True)


def mark_finished(folder: Path, mark: Mark) -> None:
    """It takes the place of the stage's other finished runs."""
    if folder.exists():
        with holding_if_idle(folder) as is_idle:
            for other in list(folder.parent.iterdir()) if is_idle else ():
                if other != folder and Mark.at(other):
                    delete_run(other)
        write_text(folder / MARK, f"{mark.record_hash} {mark.fingerprint}")


def delete_spent_checkpoints() -> None:
    """Free the state of cached results that cannot be extended, and the oldest past the limit."""
    room, finished = _limit_in_bytes(), _finished_newest_first()
    for folder in finished:
        with holding_if_idle(folder) as is_idle, suppress(OSError):
            if not (is_idle and (mark := Mark.at(folder))):
                continue
            runs = [note.parent for note in folder.rglob(FINISHED)]  # one for each repeat
            for run in runs if is_cached(mark.record_hash) else ():
                free_state(run, IN_A_SWEEP if layout.SWEEP_POINT in os.environ else None)
            if (size := sum(file.stat().st_size for file in folder.rglob("*.pt"))) <= room:
                room -= size
            elif is_cached(mark.record_hash) or folder != finished[0]:
                for run in runs:
                    free_state(run, OVER_THE_LIMIT)


@contextmanager
def holding_if_idle(folder: Path) -> Iterator[bool]:
    """Whether no experiment is training this folder's stage. If none is, none starts meanwhile."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(layout.training_lock(folder.parent.name), timeout=0))
        except Timeout:
            is_idle = False
        else:
            is_idle = True
        yield is_idle


def _finished_newest_first() -> list[Path]:
    marked = {}
    for mark in layout.checkpoints().glob(f"*/*/{MARK}"):
        with suppress(OSError):
            marked[mark.parent] = mark.stat().st_mtime
    return sorted(marked, key=marked.__getitem__, reverse=True)


def _limit_in_bytes() -> float:
    """Read from the plain params, because the typed ones need torch."""
    match read_params().get("checkpoints"):
        case {"finished_gb": int(limit) | float(limit)} if limit >= 0:
            return 1e9 * limit
    return 1e9 * FINISHED_GB
