"""The state that a finished run keeps, so that it can be extended, and freeing that state.

Nothing here imports torch, because the workspace's bookkeeping uses it too.
"""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from reflectory.storage import read_json, write_json

FINISHED = "finished.json"
KEPT_MODELS = "checkpoints"  # the folder of the models that are kept along the way
SET_ASIDE = "-earlier"  # ends the folder name of an unfinished run of another length
FINISHED_GB = 100.0
OVER_THE_LIMIT = "its state did not fit in `checkpoints.finished_gb`"


@dataclass(frozen=True)
class FinishedRun:
    """A note in a run's checkpoint folder. It outlasts the state, to say why that is gone."""

    steps: int
    why_not: str | None  # why the run cannot be extended, if it cannot

    @classmethod
    def at(cls, folder: Path) -> "FinishedRun | None":
        return cls(**read_json(folder / FINISHED)) if (folder / FINISHED).exists() else None

    def save(self, folder: Path) -> None:
        write_json(folder / FINISHED, asdict(self))


def free_state(folder: Path, why: str | None = None) -> None:
    """Of a finished run that cannot be extended. Given a reason, also of one that can."""
    run = FinishedRun.at(folder)
    if run and (why := run.why_not or why):
        for state in (*folder.glob("step-*.json"), *folder.glob("*.pt")):  # manifests first
            state.unlink()
        shutil.rmtree(folder / KEPT_MODELS, ignore_errors=True)
        if why != run.why_not:
            FinishedRun(run.steps, why).save(folder)


def keep_only(folder: Path) -> None:
    """Once its model is safe: free the finished runs beside it, and it too if it is of no use."""
    for note in list(folder.parent.glob(f"*/{FINISHED}")):
        if note.parent != folder:
            delete_run(note.parent)
    free_state(folder)


def delete_run(folder: Path) -> None:
    # Manifests go first, so that a kill midway leaves none that names a missing file.
    for manifest in sorted(folder.rglob("step-*.json")):
        manifest.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
