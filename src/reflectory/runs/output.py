"""The `output_dir` of a call from Python, which may hold the user's own files too.

A result is written beside it first and then moved in. `reflectory.json` lists what was written,
with checksums, and only a file that is still as listed there is ever replaced or deleted.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reflectory.engine import distributed
from reflectory.engine.loading.lora import adapter_base
from reflectory.errors import ReflectoryError
from reflectory.runs.hashing import file_hash
from reflectory.storage import read_json, write_json

RECORD = "reflectory.json"
TRAINED_ON = "problem_ids.txt"
# Names that a result may need. If a user's file has one, the call is refused before any work.
_OF_RESULTS = (
    *("config.json", "generation_config.json", "training.json", "counts.json", "*.safetensors"),
    *("pytorch_model*.bin", "tokenizer*.json", "chat_template*", "adapter_config.json"),
    TRAINED_ON,
)


def read_record(folder: Path) -> dict[str, Any]:
    """Empty unless a call from Python wrote into the folder."""
    return read_json(folder / RECORD) if (folder / RECORD).is_file() else {}


class OutputDir:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ReflectoryError(f"`output_dir` must be a folder's path, not {folder!r:.60}.")
        self.folder = Path(folder).expanduser().resolve()
        self.checkpoints = self.folder / ".checkpoints"
        self.unfinished = self.checkpoints / "unfinished"  # the result, until it is whole
        self.replies = self.checkpoints / "replies"

    @contextmanager
    def locked(self, reads: Mapping[str, Path]) -> Iterator[None]:
        """`reads` are the folders that the call reads, by name."""
        with ExitStack() as stack:
            distributed.once_per_machine(lambda: self._lock(stack, reads))
            yield

    def _lock(self, stack: ExitStack, reads: Mapping[str, Path]) -> None:
        try:
            listed = read_record(self.folder).get("files", {})
            self._require_apart(reads, {(self.folder / name).parent for name in listed})
            for found in (path for name in _OF_RESULTS for path in self.folder.glob(name)):
                if found.name not in listed:
                    raise self._refusal(found)
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(self.checkpoints / "lock", timeout=0))
        except Timeout:
            raise ReflectoryError(f"Another run is writing to {self.folder}.") from None
        except OSError as error:
            raise ReflectoryError(f"Cannot write to {self.folder}: {error.strerror}.") from error
        shutil.rmtree(self.unfinished, ignore_errors=True)

    def _require_apart(self, reads: Mapping[str, Path], ours: set[Path]) -> None:
        for name, folder in reads.items():
            if folder == self.folder:
                raise ReflectoryError(f"`output_dir` is the folder of '{name}'. Choose another.")
            is_inside = folder in ours or folder.is_relative_to(self.checkpoints)
            if is_inside or adapter_base(folder) == self.folder:
                raise ReflectoryError(
                    f"'{name}' needs files in `output_dir` that the result would replace. Choose "
                    "another `output_dir`."
                )

    def differences(self, inputs: Mapping[str, object]) -> list[str] | None:
        """The names of the inputs that differed for the result here. None if there is no result."""
        record = read_record(self.folder)
        is_there = any((self.folder / name).exists() for name in record.get("files", {}))
        if not (is_there and (stored := record.get("inputs"))):
            return None
        return [name for name in {**inputs, **stored} if stored.get(name) != inputs.get(name)]

    def holds(self, inputs: Mapping[str, object]) -> bool:
        """Whether the whole result of these very inputs is here."""
        files = read_record(self.folder).get("files", {})
        return self.differences(inputs) == [] and all((self.folder / f).is_file() for f in files)

    def require_replaceable(self, differences: list[str] | None, overwrite: bool) -> None:
        if differences and not overwrite:
            raise ReflectoryError(
                f"{self.folder} holds the result of a call that differed in its "
                f"{', '.join(differences)}. Choose another `output_dir`, or replace that result "
                "with `overwrite=True`."
            )

        def require_unedited() -> None:
            for name in read_record(self.folder).get("files", {}):
                if self._is_users(name):
                    raise self._refusal(self.folder / name)

        distributed.once_per_machine(require_unedited)

    def publish(self, inputs: Mapping[str, object], **facts: object) -> None:
        """Move the finished result in, in place of the earlier one."""
        distributed.all_gather_object(None)  # every process has stopped writing
        distributed.once_per_machine(lambda: self._publish({"inputs": inputs, **facts}))

    def _publish(self, record: dict[str, object]) -> None:
        written = sorted(path for path in self.unfinished.rglob("*") if path.is_file())
        new = {p.relative_to(self.unfinished).as_posix(): [file_hash(p)] for p in written}
        old = read_record(self.folder).get("files", {})
        if clashes := [name for name in new if self._is_users(name)]:
            kept = self.unfinished.rename(tempfile.mkdtemp(prefix="result-", dir=self.folder))
            raise ReflectoryError(
                f"The result is in {kept}, since it would have replaced your {clashes[0]}."
            )
        stale = [name for name in old if name not in new and not self._is_users(name)]
        # If the process dies among the moves, both versions of each file are still known as ours.
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        write_json(self.folder / RECORD, {"files": both})
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # its folder is not empty yet
                os.removedirs((self.folder / name).parent)
        for name in new:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.unfinished / name).replace(self.folder / name)
        write_json(self.folder / RECORD, record | {"files": new})
        shutil.rmtree(self.unfinished)

    def _is_users(self, name: str) -> bool:
        path, listed = self.folder / name, read_record(self.folder).get("files", {})
        return path.exists() and (path.is_dir() or file_hash(path) not in listed.get(name, []))

    def _refusal(self, path: Path) -> ReflectoryError:
        return ReflectoryError(
            f"{path} is not as Reflectory wrote it, and the result could replace it. Move it, or "
            "choose another `output_dir`."
        )
