"""Sending records to MLflow. Sending one again adds only what the store lacks."""

import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow import entities

from reflectory.workspace import layout
from reflectory.workspace.records import Record, has_ended, outbox, producer

MAX_PARAM_CHARACTERS = 6000
# By default, one call to a server that is down is retried for minutes.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
# Without it, the UI opens on its pages for LLM applications.
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{layout.local_state()}/mlflow.db"


class Tracker:
    def __init__(self) -> None:
        for name, value in IMPATIENT.items():
            os.environ.setdefault(name, value)
        state = layout.local_state()
        # Writers that meet a new database at once crash in its migration, so they take turns.
        self.lock = FileLock(state / "locks" / "mlflow")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "reflectory")
        with self.lock:
            mlflow.set_tracking_uri(tracking_uri())
            self.client = mlflow.MlflowClient()
            if (found := self.client.get_experiment_by_name(name)) is None:
                # A server chooses the place itself; a database would use the current folder.
                served = not tracking_uri().startswith("sqlite:")
                artifacts = None if served else (state / "mlflow-artifacts").as_uri()
                self.experiment: str = self.client.create_experiment(name, artifacts, FOR_TRAINING)
            else:
                self.experiment = found.experiment_id
                if found.lifecycle_stage == "deleted":
                    self.client.restore_experiment(self.experiment)

    def send_outbox(self, records: list[Record]) -> None:
        """Send the attempts that have ended, oldest first."""
        with self.lock:
            ended = {path: has_ended(path.stem) for path in outbox().glob("*.json")}
            waiting = {path: Record.load(path) for path in ended}
            for path, record in sorted(waiting.items(), key=lambda item: item[1].started):
                if record.status == "RUNNING" and ended[path]:  # it died with its courier
                    record.status, record.ended = "KILLED", path.stat().st_mtime
                if record.status != "RUNNING":
                    self.send(record, records)
                    path.unlink()

    def send(self, record: Record, records: list[Record]) -> Any:
        """Return the record's run. `records` tell which stages made its inputs."""
        with self.lock:
            run = self.find(record) or self._create(record)
            if run.info.status != "RUNNING":
                return run
            run_id = run.info.run_id
            sent = int(run.data.tags.get("steps_sent", 0))
            tags = {**record.tags, "steps_sent": max(len(record.history), sent)}
            self.client.log_batch(
                run_id,
                metrics=[*_curves(record, sent), *_metrics(record)],
                tags=[entities.RunTag(key, str(value)) for key, value in tags.items()],
            )
            if record.status != "RUNNING":
                # Params cannot be changed once logged, and only now have their defaults.
                self.client.log_batch(run_id, params=list(_params(record)))
                self._link_inputs(run_id, record, records)
                self._link_outputs(run_id, record)
                self.client.set_terminated(run_id, record.status, _milliseconds(record.ended))
            return self.client.get_run(run_id)

    def find(self, record: Record) -> Any:
        runs = self.client.search_runs([self.experiment], f"tags.attempt = '{record.attempt}'")
        return runs[0] if runs else None

    def _create(self, record: Record) -> Any:
        kind, _, key = record.stage.partition("@")
        tags = {
            "attempt": record.attempt,
            "fingerprint": record.fingerprint,
            "stage": kind,
            "entry": key.partition("-")[0],
            **{f"code.{name}": value for name, value in record.code.items()},
        }
        return self.client.create_run(
            self.experiment, _milliseconds(record.started), tags, record.stage
        )

    def _link_inputs(self, run_id: str, record: Record, records: list[Record]) -> None:
        for path, dvc_hash in record.inputs.items():
            maker = producer(records, path, dvc_hash) if layout.is_model(path) else None
            # A model that came from the cache may be new to this store.
            made = self.send(maker, records) if maker else None
            if not (made and made.outputs and made.outputs.model_outputs):
                self.client.log_inputs(run_id, [_dataset(path, dvc_hash, "input")])
                continue
            model_id = made.outputs.model_outputs[0].model_id
            self.client.log_inputs(run_id, models=[entities.LoggedModelInput(model_id)])
        self.share_scores(record, records)

    def share_scores(self, record: Record, records: list[Record]) -> None:
        """Put an evaluation's scores on the run that made its model, beside params and curves."""
        scores = {name: v for name, v in record.metrics.items() if name.startswith("test/")}
        for path in filter(layout.is_model, record.inputs if scores else ()):
            maker = producer(records, path, record.inputs[path])
            # A sweep may test the workspace's own models in other ways.
            if maker is None or maker.tags.get("sweep_point") != record.tags.get("sweep_point"):
                continue
            made, now = self.send(maker, records), _milliseconds(time.time())
            model_id = made.outputs.model_outputs[0].model_id
            changed = [
                entities.Metric(legal_name(name), value, now, 0, model_id=model_id)
                for name, value in scores.items()
                if made.data.metrics.get(legal_name(name)) != value
            ]
            self.client.log_batch(made.info.run_id, changed)

    def _link_outputs(self, run_id: str, record: Record) -> None:
        for path, dvc_hash in record.outputs.items():
            if not layout.is_model(path):
                self.client.log_inputs(run_id, [_dataset(path, dvc_hash, "output")])
                continue
            model = mlflow.create_external_model(
                Path(path).name,
                source_run_id=run_id,
                tags={"dvc_path": path, "dvc_hash": dvc_hash},
                experiment_id=self.experiment,
            )
            self.client.log_outputs(run_id, [entities.LoggedModelOutput(model.model_id, 0)])


def _dataset(path: str, dvc_hash: str, context: str) -> Any:
    dataset = entities.Dataset(path[-500:], dvc_hash, "local", json.dumps({"uri": path}))
    return entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", context)])


def _curves(record: Record, sent: int) -> Iterator[Any]:
    clock = record.started + sum(row.get("seconds", 0) for row in record.history[:sent])
    for step, row in enumerate(record.history[sent:], sent + 1):
        clock += row.get("seconds", 0)
        for name, value in row.items():
            yield entities.Metric(legal_name(name), value, _milliseconds(clock), step)


def _metrics(record: Record) -> Iterator[Any]:
    when = _milliseconds(record.ended or record.started)
    for name, value in record.metrics.items():
        yield entities.Metric(legal_name(name), value, when, 0)


def _params(record: Record) -> Iterator[Any]:
    # "students.ARM.training.steps" becomes "training.steps", so that arms line up in columns.
    pending = [("" if "." in key else key, value) for key, value in record.params.items()]
    while pending:
        key, value = pending.pop()
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            pending += [(f"{key}.{part}".lstrip("."), inner) for part, inner in value.items()]
        else:
            yield entities.Param(legal_name(key), str(value)[:MAX_PARAM_CHARACTERS])


def legal_name(name: str) -> str:
    """One illegal name would make MLflow reject every value sent with it."""
    name = re.sub(r"[^\w .:/-]", "_", name.replace("@", "_at_"))
    return "/".join(part if part.strip(".") else "_" for part in name[:250].split("/"))


def _milliseconds(seconds: float | None) -> int:
    return int(1000 * (seconds or 0))
