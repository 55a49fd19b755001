"""Unfinished training on disk.

Tensors go into files of their own. A checkpoint exists once a small manifest that names them,
with their checksums, has been renamed into place.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from reflectory.engine import distributed
from reflectory.errors import ReflectoryError
from reflectory.storage import atomic_write, read_json, write_json

KEPT = 2  # the older one is the way back if the newer turns out to be damaged


@dataclass
class Progress:
    """All that the loop knows besides its tensors."""

    history: list[dict[str, float]] = field(default_factory=list)  # metrics of each step done
    memory: dict[str, Any] = field(default_factory=dict)
    specimens: list[dict[str, Any]] = field(default_factory=list)
    best_step: int | None = None
    # What each stored set of tensors is -> its file's name and checksum
    tensors: dict[str, list[str]] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return len(self.history)


class Checkpoints:
    """Each machine of a team keeps its own copy, so they need not share a disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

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

    def _delete_unneeded(self, current: Progress) -> None:
        manifests = self._manifests()[-KEPT:]
        states = [current, *filter(None, map(self._read, manifests))]
        needed = {name for state in states for name, _ in state.tensors.values()}
        for path in self.folder.iterdir():
            if path not in manifests and path.name not in needed:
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


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _content_checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
