"""The state of a training run on disk.

Tensors go into files of their own. A checkpoint exists once a small manifest that names them,
with their checksums, has been renamed into place.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, NotRequired, TypedDict

import torch

from reflectory.engine import distributed
from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.storage import atomic_write, read_json, write_json
from reflectory.training.finished_runs import SET_ASIDE, FinishedRun, delete_run

CHECKPOINT_BYTES = 12  # for each trained weight, with Adam's two moments, in float32
KEPT = 2  # the older one is the way back if the newer turns out to be damaged


class PhaseRecord(TypedDict):
    """What the steps of a phase have assumed about its length. `schedule` fills and reads it."""

    steps: int  # a forecast, until a `flop_budget` is spent
    limits: NotRequired[list[float | None] | None]  # with such a budget: it, and the most steps
    problems: int  # how many make an epoch
    cut_from: int | None  # the steps that its method read when it planned its phases, if it did
    tied_by: str | None  # why the phase cannot go on to another length, if it cannot


@dataclass
class Progress:
    """All that the loop knows besides its tensors."""

    history: list[dict[str, float]] = field(default_factory=list)  # metrics of each step done
    memory: dict[str, Any] = field(default_factory=dict)
    specimens: list[dict[str, Any]] = field(default_factory=list)  # the report's sample rollouts
    best_step: int | None = None
    # What each stored set of tensors is -> its file's name and checksum
    tensors: dict[str, list[str]] = field(default_factory=dict)
    phases: list[PhaseRecord] = field(default_factory=list)  # those that have begun
    replies: list[dict[str, Any]] = field(default_factory=list)  # that the console has shown
    kept_steps: list[int] = field(default_factory=list)  # whose models were kept

    @property
    def step(self) -> int:
        return len(self.history)


class Checkpoints:
    """One run's folder. Each machine keeps its own copy, so they need not share a disk.

    The caller names the folder after all that the result depends on, except the run's length.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def resume(self, objection: Callable[[Progress], str | None]) -> Progress:
        """The furthest checkpoint that `objection` has nothing against, or an empty one.

        An unfinished run that does not fit is set aside, in case the edit is undone.
        """
        aside = self.folder.with_name(self.folder.name + SET_ASIDE)
        current, earlier = self.latest(), Checkpoints(aside).latest()
        why_not = objection(current)
        if earlier.step > (0 if why_not else current.step) and not objection(earlier):
            distributed.once_per_machine(lambda: _swap(self.folder, aside))
            return earlier
        if why_not:
            _note_fresh_start(current.step, why_not)
            distributed.once_per_machine(lambda: self._make_room(aside))
            return Progress()
        if not current.step and (freed := FinishedRun.at(self.folder)) and freed.why_not:
            _note_fresh_start(freed.steps, freed.why_not)
        return current

    def _make_room(self, aside: Path) -> None:
        if FinishedRun.at(self.folder):
            delete_run(self.folder)
        else:
            delete_run(aside)
            self.folder.rename(aside)

    def finish(self, progress: Progress, why_not_extendable: str | None) -> None:
        """Keep only the last checkpoint, and note that the run is complete."""

        def trim() -> None:
            self._delete_unneeded(progress, kept=1)
            FinishedRun(progress.step, why_not_extendable).save(self.folder)

        distributed.once_per_machine(trim)

    def latest(self) -> Progress:
        """The newest checkpoint that every machine has, verified; or an empty one."""
        held = distributed.all_gather_object(
            distributed.once_per_machine(lambda: {path.name for path in self._manifests()})
        )
        return distributed.once_per_machine(lambda: self._latest_of(set.intersection(*held)))

    def _latest_of(self, names: set[str]) -> Progress:
        for manifest in self._manifests():
            if manifest.name not in names:
                manifest.unlink()
        if not (manifests := self._manifests()):
            return Progress()
        progress = self._read(manifests[-1])
        if progress is None:
            self._discard(manifests, manifests[-1])
        for name, checksum in progress.tensors.values():
            if not (self.folder / name).exists() or _checksum(self.folder / name) != checksum:
                self._discard(manifests, self.folder / name)
        return progress

    def store(self, progress: Progress, role: str, tensors: dict[str, Any]) -> None:
        path = self.folder / f"{role}-{progress.step}.pt"
        checksum = distributed.once_per_machine(lambda: self._write_tensors(path, tensors))
        progress.tensors[role] = [path.name, checksum]

    def _write_tensors(self, path: Path, tensors: dict[str, Any]) -> str:
        try:
            with atomic_write(path) as scratch, scratch.open("wb") as file:
                torch.save(tensors, file)
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in RuntimeError
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            self._cannot_write(error.__context__ or error)
        return _checksum(path)

    def load(self, progress: Progress, role: str) -> dict[str, Any]:
        path = self.folder / progress.tensors[role][0]
        # Mapped, the processes of a machine share one copy in memory.
        tensors: dict[str, Any] = torch.load(
            path, "cpu", weights_only=True, mmap=distributed.world_size() > 1
        )
        return tensors

    def commit(self, progress: Progress) -> None:
        distributed.once_per_machine(lambda: self._write_manifest(progress))
        self.prune(progress)

    def _write_manifest(self, progress: Progress) -> None:
        content = asdict(progress)
        try:
            write_json(
                self.folder / f"step-{progress.step:09}.json",
                {"checksum": _content_checksum(content), "progress": content},
            )
        except OSError as error:
            self._cannot_write(error)

    def prune(self, current: Progress) -> None:
        """Delete every file that neither the newest checkpoints nor the running loop needs."""
        distributed.once_per_machine(lambda: self._delete_unneeded(current))

    def _delete_unneeded(self, current: Progress, kept: int = KEPT) -> None:
        manifests = self._manifests()[-kept:]
        states = [current, *filter(None, map(self._read, manifests))]
        needed = {name for state in states for name, _ in state.tensors.values()}
        # Old manifests go first, so that a kill midway leaves none that names a missing file.
        for path in dict.fromkeys([*self._manifests(), *self.folder.iterdir()]):
            if path.is_file() and path not in manifests and path.name not in needed:
                path.unlink()

    def _manifests(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.json"))

    def _read(self, manifest: Path) -> Progress | None:
        try:
            json.loads(manifest.read_bytes())
        except ValueError:
            return None
        stored = read_json(manifest)
        intact = stored.get("checksum") == _content_checksum(stored.get("progress"))
        return Progress(**stored["progress"]) if intact else None

    def _discard(self, manifests: list[Path], damaged: Path) -> NoReturn:
        manifests.pop().rename(self.folder / "damaged.json")
        earlier = int(manifests[-1].stem.removeprefix("step-")) if manifests else 0
        raise ReflectoryError(
            f"The newest checkpoint is damaged: {damaged} is missing or not as it was written. "
            f"It has been set aside; run again to continue from step {earlier}."
        )

    def _cannot_write(self, error: BaseException) -> NoReturn:
        raise ReflectoryError(
            f"Cannot write a checkpoint in {self.folder}: {error}. Earlier checkpoints are "
            "intact. If the disk is full, free some space and run again to resume."
        ) from error


def _note_fresh_start(steps: int, why: str) -> None:
    if not distributed.local_rank():
        note(f"Training from the start, and not from the saved step {steps}, because {why}.")


def _swap(folder: Path, aside: Path) -> None:
    spare = aside.with_name(f"{aside.name}-moving")
    delete_run(spare)
    folder.mkdir(exist_ok=True)
    folder.rename(spare)
    aside.rename(folder)
    spare.rename(aside)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _content_checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
