"""A process that uploads one stage's record to MLflow while the stage runs.

The stage only writes files, so a slow or absent server cannot hold it up. The end of standard
input says that the stage is over, however it ended.
"""

import select
import sys
import time

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.workspace.commands import collect_garbage_rarely
from reflectory.workspace.tracking.records import Record, outbox, workspace_records
from reflectory.workspace.tracking.score_sync import ScoreSync
from reflectory.workspace.tracking.tracker import Tracker, store_errors

SECONDS_BETWEEN_UPLOADS = 10


def follow_stage(attempt: str) -> None:
    path = outbox() / f"{attempt}.json"
    tracker, failure, over = None, None, False
    while not over:
        pause = SECONDS_BETWEEN_UPLOADS if tracker or failure else 0
        over = bool(select.select([sys.stdin], [], [], pause)[0])
        try:
            record = Record.load(path)
        except FileNotFoundError:
            return  # another stage's uploader has sent it
        if over and record.status == "RUNNING":
            record.status, record.ended = "KILLED", time.time()
            record.save(path)
        if over and failure:
            break  # do not make the stage wait for a server that has just failed
        try:
            with store_errors():
                tracker, failure = tracker or Tracker(), None
                if over:
                    upload_ended(tracker, everything=record.kind == "report")
                else:
                    tracker.send(record, workspace_records() if record.ended else [])
        except ReflectoryError as error:  # the record is safe on disk
            failure = error
    if failure:
        note(f"MLflow missed this stage; `reflectory sync` sends it later. ({failure})")


def upload_ended(tracker: Tracker, everything: bool) -> None:
    records = workspace_records()
    sent = {record.attempt for record in tracker.send_outbox(records)}
    scores = ScoreSync(tracker, records)
    if everything:
        scores.sync_all()
    else:
        scores.sync_some([record for record in records if record.attempt in sent])


def upload_workspace() -> None:
    try:
        with store_errors():
            upload_ended(Tracker(), everything=True)
    except ReflectoryError as error:
        note(f"MLflow is out of date; `reflectory sync` brings it up to date. ({error})")


if __name__ == "__main__":
    collect_garbage_rarely()
    follow_stage(sys.argv[1]) if sys.argv[1:] else upload_workspace()
