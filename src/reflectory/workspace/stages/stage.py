"""The frame around every stage: its inputs, its record, and a guard against edits."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, overload

import reflectory
from reflectory.errors import ReflectoryError
from reflectory.images import store
from reflectory.workspace import layout
from reflectory.workspace.commands import user_errors
from reflectory.workspace.config.params import parse
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.dependencies.stage_inputs import Inputs
from reflectory.workspace.dvc_repo import declared_outputs, dvc_hash, stage_definition
from reflectory.workspace.outputs.spares import save_spares
from reflectory.workspace.secrets import scrubbed
from reflectory.workspace.stages.checkpoint_cleanup import (
    Mark,
    delete_spent_checkpoints,
    mark_finished,
    reopen,
)
from reflectory.workspace.tracking.records import Record, alive, outbox, record_path
from reflectory.workspace.tracking.uploading import uploading_to_mlflow

SECONDS_BETWEEN_UPDATES = 5

Kind = TypeVar("Kind")


class Stage:
    def __init__(self, name: str) -> None:
        self.name, self.key = name, name.partition("@")[2]
        self._definition = stage_definition(name)
        self.inputs = Inputs.declared(self._definition)
        if layout.WORKER_CLONE in os.environ and (changes := self.inputs.changes()):
            raise ReflectoryError(
                f"This worker's clone lacks the same {', '.join(changes)} as the coordinator. "
                "Copy or pull that to every worker."
            )
        self.require_unchanged("since the `inputs` stage ran")
        self.checkpoint_folder = layout.checkpoints() / name / self.inputs.checkpoint_key()
        self.record = Record(
            stage=name,
            attempt=uuid.uuid4().hex,
            fingerprint=self.inputs.fingerprint(),
            started=time.time(),
            params={key: self.inputs.live(key) for key in self.inputs.params},
            code=_code_version(self.inputs.code),
            inputs=self.inputs.files,
            tags={"workspace": Path.cwd().name},
        )
        if point := os.environ.get(layout.SWEEP_POINT):
            self.record.tags["sweep_point"] = point
        # A helper is a further process of the same stage. It leaves the records to its leader.
        self.is_helper = os.environ.get("LOCAL_RANK", "0") != "0"
        self._next_post = 0.0

    @overload
    def settings(self, kind: type[Kind], key: str) -> Kind: ...
    @overload
    def settings(self, kind: object, key: str) -> Any: ...
    def settings(self, kind: object, key: str) -> Any:
        """Typed params. Only those that dvc.yaml declares for the stage can be read."""
        settings = parse(kind, self.inputs.live(key), key)
        # With the defaults filled in, two arms' records differ only where the arms do.
        self.record.params[key] = settings.model_dump(mode="json", exclude_none=True)
        for reference in settings.references(f"{key}."):
            if reference.name not in self.inputs.folders:
                raise ReflectoryError(_edited([reference.key], "since the `inputs` stage ran"))
        return settings

    def show_history(self, history: list[dict[str, float]]) -> None:
        self.record.history = history
        if time.monotonic() > self._next_post and not self.is_helper:
            self.post()

    def post(self) -> None:
        started = time.monotonic()
        with suppress(OSError):  # tracking never stops the work
            self.record.save(outbox() / f"{self.record.attempt}.json")
        # A long history takes long to write, and must not take more than 1% of the time.
        self._next_post = started + max(SECONDS_BETWEEN_UPDATES, 100 * (time.monotonic() - started))

    def require_unchanged(self, when: str) -> None:
        # DVC notes a stage's inputs after it ends, so it would file the outputs under the edit.
        if changes := self.inputs.changes():
            raise ReflectoryError(_edited(changes, when))

    def finish(self) -> None:
        record, own_record = self.record, record_path(self.name)
        written = [p for p in map(Path, declared_outputs(self._definition)) if p != own_record]
        seeds = [run for path in written for run in layout.seeds_in(path)]  # students read these
        record.outputs = {path.as_posix(): dvc_hash(path) for path in (*written, *seeds)}
        save_spares(written)
        self.require_unchanged(f"while {self.name} ran, so its result was not kept")
        record.status, record.ended = "FINISHED", time.time()
        seconds = record.metrics.get("cost/seconds", 0) + record.ended - record.started
        record.metrics |= {"cost/seconds": seconds, "cost/peak_memory_gb": _peak_memory_gb()}
        record.save(own_record)
        mark_finished(self.checkpoint_folder, Mark(dvc_hash(own_record), record.fingerprint))


def _edited(changes: list[str], when: str) -> str:
    return f"{', '.join(changes)} changed {when}. Run `dvc repro` again."


@contextmanager
def running_stage() -> Iterator[Stage]:
    with user_errors():
        if "DVC_STAGE" not in os.environ:
            raise ReflectoryError("Stages are run by DVC: use `dvc repro` or `dvc repro STAGE`.")
        stage = Stage(os.environ["DVC_STAGE"])
        store.look_in(layout.IMAGES, is_shared=True)
        os.environ[store.NEW_IMAGES] = str(layout.local_state() / store.FOLDER)
        # A rank's parent is the stage's launcher. If that was killed, so was the stage.
        ending = signal.SIGKILL if "LOCAL_RANK" in os.environ else signal.SIGTERM
        threading.Thread(target=_end_with_parent, args=[os.getppid(), ending], daemon=True).start()
        if stage.is_helper:
            yield stage
            return
        reopen(stage.checkpoint_folder, stage.record.fingerprint)
        delete_spent_checkpoints()
        with _tracked(stage):
            yield stage
            stage.finish()
        # Waiting for MLflow took time, and this is the last moment before DVC reads the inputs.
        stage.require_unchanged(f"while {stage.name} ran, so its result was not kept")


@contextmanager
def _tracked(stage: Stage) -> Iterator[None]:
    with alive(stage.record.attempt):
        stage.post()
        with uploading_to_mlflow(stage.record.attempt):
            try:
                yield
            except BaseException as error:
                by_user = isinstance(error, KeyboardInterrupt)
                stage.record.status = "KILLED" if by_user else "FAILED"
                stage.record.ended = time.time()
                stage.record.tags["error"] = "Ctrl-C" if by_user else scrubbed(str(error))
                raise
            finally:
                stage.post()


def _end_with_parent(parent: int, ending: signal.Signals) -> None:
    """A stage outlives a killed DVC, and nothing would record its result. So it saves and ends."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), ending)


def _code_version(hashes: dict[str, str]) -> dict[str, str]:
    code = {"hash": digest(hashes), "reflectory": reflectory.__version__}
    with suppress(OSError, subprocess.CalledProcessError):
        described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        code["git"] = subprocess.check_output(
            described, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return code | {library: version(library) for library in ("torch", "transformers")}


def _peak_memory_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
