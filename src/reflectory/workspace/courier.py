"""A process that carries one stage's record to MLflow while the stage runs.

The stage only writes files, so a slow or absent server cannot hold it up. The end of standard
input says that the stage is over, however it ended.
"""

import logging
import select
import sys
import time

from reflectory.progress import note
from reflectory.workspace.commands import collect_garbage_rarely
from reflectory.workspace.records import Record, outbox, workspace_records

SECONDS_BETWEEN_TRIPS = 10


def carry(attempt: str) -> None:
    from reflectory.workspace.tracking import Tracker

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    path = outbox() / f"{attempt}.json"
    tracker, failure, over = None, None, False
    while not over:
        pause = SECONDS_BETWEEN_TRIPS if tracker or failure else 0
        over = bool(select.select([sys.stdin], [], [], pause)[0])
        try:
            record = Record.load(path)
        except FileNotFoundError:
            return  # another stage's courier has delivered it
        if over and record.status == "RUNNING":
            record.status, record.ended = "KILLED", time.time()
            record.save(path)
        if over and failure:
            break  # do not make the stage wait for a server that has just failed
        try:
            tracker, failure = tracker or Tracker(), None
            if over:
                tracker.send_outbox(workspace_records())
            else:
                tracker.send(record, workspace_records() if record.ended else [])
        except Exception as error:  # whatever is wrong with the store, the record is safe on disk
            failure = error
    if failure:
        reason = str(failure).partition("\n")[0][:200]
        note(f"MLflow missed this stage; `reflectory sync` sends it later. ({reason})")


if __name__ == "__main__":
    collect_garbage_rarely()
    carry(sys.argv[1])
