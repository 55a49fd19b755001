"""What a stage did: stored beside its outputs, so that it comes back from the cache with them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from reflectory.storage import read_json, write_json, write_text
from reflectory.workspace import layout


@dataclass
class Record:
    stage: str  # as DVC names it
    attempt: str  # unique to one execution
    fingerprint: str  # equal for executions with the same params, inputs and code
    started: float
    params: dict[str, Any]
    code: dict[str, str]
    inputs: dict[str, str]  # path -> DVC hash
    status: Literal["RUNNING", "FINISHED", "FAILED", "KILLED"] = "RUNNING"
    ended: float | None = None
    outputs: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    further_histories: list[list[dict[str, float]]] = field(default_factory=list)  # of repeats
    specimens: list[dict[str, Any]] = field(default_factory=list)  # a few of its rollouts
    replies: list[dict[str, Any]] = field(default_factory=list)  # that the console showed

    @property
    def kind(self) -> str:
        return self.stage.partition("@")[0]

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Record":
        return cls(**read_json(path))


def record_path(stage: str) -> Path:
    return layout.RECORDS / f"{stage.replace('@', '/')}.json"


def outbox() -> Path:
    """Records that MLflow has not yet received in full."""
    return layout.local_state() / "outbox"


@contextmanager
def alive(attempt: str, timeout: float = -1) -> Iterator[None]:
    """Held while an attempt runs. However it dies, even with the machine, the lock is released."""
    path = outbox() / f"{attempt}.lock"
    with FileLock(path, timeout):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def has_ended(attempt: str) -> bool:
    try:
        with alive(attempt, timeout=0):
            return True
    except Timeout:
        return False


def workspace_records() -> list[Record]:
    records = []
    for path in layout.RECORDS.rglob("*.json"):
        with suppress(FileNotFoundError):  # DVC removes a record when its stage starts again
            records.append(Record.load(path))
    return sorted(records, key=lambda record: record.started)


def producer(records: list[Record], path: str, dvc_hash: str) -> Record | None:
    """The stage that wrote exactly this content at this path."""
    return next((record for record in records if record.outputs.get(path) == dvc_hash), None)


def note_shown(records: list[Record]) -> None:
    """MLflow shows the results of exactly these."""
    write_text(_shown_path(), _attempts(records))


def are_shown(records: list[Record]) -> bool:
    return _shown_path().exists() and _shown_path().read_text("utf-8") == _attempts(records)


def _shown_path() -> Path:
    return layout.local_state() / "mlflow-shown"


def _attempts(records: list[Record]) -> str:
    return " ".join(record.attempt for record in records)
