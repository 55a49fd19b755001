"""A process that carries one stage's record to MLflow while the stage runs.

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
from reflectory.workspace.tracking.standings import Standings
from reflectory.workspace.tracking.tracker import Tracker, store_errors

SECONDS_BETWEEN_TRIPS = 10


def carry(attempt: str) -> None:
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
            with store_errors():
                tracker, failure = tracker or Tracker(), None
                if over:
                    deliver(tracker, everything=record.kind == "report")
                else:
                    tracker.send(record, workspace_records() if record.ended else [])
        except ReflectoryError as error:  # the record is safe on disk
            failure = error
    if failure:
        note(f"MLflow missed this stage; `reflectory sync` sends it later. ({failure})")


def deliver(tracker: Tracker, everything: bool) -> None:
    records = workspace_records()
    sent = {record.attempt for record in tracker.send_outbox(records)}
    standings = Standings(tracker, records)
    if everything:
        standings.show_all()
    else:
        standings.show_some([record for record in records if record.attempt in sent])


def catch_up() -> None:
    try:
        with store_errors():
            deliver(Tracker(), everything=True)
    except ReflectoryError as error:
        note(f"MLflow is out of date; `reflectory sync` brings it up to date. ({error})")


if __name__ == "__main__":
    collect_garbage_rarely()
    carry(sys.argv[1]) if sys.argv[1:] else catch_up()
