"""A process that uploads a stage's record to MLflow while the stage runs.

The stage only writes files, so a slow or absent server cannot hold it up. Importing MLflow takes
seconds, so the first stage of a `dvc repro` starts this process, and the later ones use it in turn.
It ends with DVC, or after a stage that MLflow missed. uploading.py has the stage's side.
"""

import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.workspace.commands import collect_garbage_rarely
from reflectory.workspace.dvc_repo import is_dvc
from reflectory.workspace.tracking.records import Record, outbox, workspace_records
from reflectory.workspace.tracking.score_sync import ScoreSync
from reflectory.workspace.tracking.tracker import Tracker, store_errors
from reflectory.workspace.tracking.uploading import PATIENCE_SECONDS, uploader_address

SECONDS_BETWEEN_UPLOADS = 10
SECONDS_BETWEEN_LOOKS_AT_DVC = 0.05

_tracker = cache(Tracker)


def serve_stages(stage: socket.socket | None, dvc_pid: int) -> None:
    while stage and serve(stage):
        stage = _next_stage(stage, dvc_pid)
    if stage:
        stage.close()


def serve(stage: socket.socket) -> bool:
    """Return whether MLflow got everything."""
    with stage.makefile(encoding="utf-8") as lines:
        attempt = lines.readline().strip()
    with _end_of(stage) as ended:
        return follow_stage(attempt, ended) if attempt else upload_workspace()


@contextmanager
def _end_of(stage: socket.socket) -> Iterator[threading.Event]:
    """An upload that outlasts the stage's patience ends this process, which frees its locks."""

    def watch() -> None:
        with suppress(OSError):
            stage.recv(1)
        signal.alarm(PATIENCE_SECONDS)
        ended.set()

    ended = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    yield ended
    ended.wait()
    signal.alarm(0)


def _next_stage(last: socket.socket, dvc_pid: int) -> socket.socket | None:
    """Let the last stage go. None if no other comes, or this file system can hold no socket."""
    address = Path(uploader_address(dvc_pid))
    with last, socket.socket(socket.AF_UNIX) as listener, suppress(OSError):
        address.unlink(missing_ok=True)
        listener.bind(str(address))
        try:
            listener.listen()
            last.close()  # only now, so that the next stage finds this process
            while is_dvc(dvc_pid):
                if select.select([listener], [], [], SECONDS_BETWEEN_LOOKS_AT_DVC)[0]:
                    return listener.accept()[0]
        finally:
            address.unlink(missing_ok=True)
    return None


def follow_stage(attempt: str, ended: threading.Event) -> bool:
    path = outbox() / f"{attempt}.json"
    failure, over, pause = None, False, 0
    while not over:
        over, pause = ended.wait(pause), SECONDS_BETWEEN_UPLOADS
        try:
            record = Record.load(path)
        except FileNotFoundError:
            return True  # another stage's uploader has sent it
        if over and record.status == "RUNNING":
            record.status, record.ended = "KILLED", time.time()
            record.save(path)
        if over and failure:
            break  # do not make the stage wait for a server that has just failed
        try:
            with store_errors():
                tracker, failure = _tracker(), None
                if over:
                    upload_ended(tracker, everything=record.kind == "report")
                else:
                    tracker.send(record, workspace_records() if record.ended else [])
        except ReflectoryError as error:  # the record is safe on disk
            failure = error
    if failure:
        note(f"MLflow missed this stage; `reflectory sync` sends it later. ({failure})")
    return not failure


def upload_ended(tracker: Tracker, everything: bool) -> None:
    records = workspace_records()
    sent = {record.attempt for record in tracker.send_outbox(records)}
    scores = ScoreSync(tracker, records)
    if everything:
        scores.sync_all()
    else:
        scores.sync_some([record for record in records if record.attempt in sent])


def upload_workspace() -> bool:
    try:
        with store_errors():
            upload_ended(_tracker(), everything=True)
    except ReflectoryError as error:
        note(f"MLflow is out of date; `reflectory sync` brings it up to date. ({error})")
        return False
    return True


if __name__ == "__main__":
    collect_garbage_rarely()
    serve_stages(socket.socket(fileno=int(sys.argv[1])), dvc_pid=int(sys.argv[2]))
