"""Sending records to MLflow. Sending one again adds only what the store lacks."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow import entities
from mlflow.exceptions import MlflowException

from reflectory.errors import ReflectoryError
from reflectory.training.replies import as_reply
from reflectory.workspace import layout
from reflectory.workspace.secrets import about_the_store, scrubbed, scrubbed_param
from reflectory.workspace.tracking.costs import cost_metrics
from reflectory.workspace.tracking.records import Record, has_ended, outbox, producer
from reflectory.workspace.tracking.store import is_database, make_ready, sqlite_file, tracking_uri

MAX_PARAM_CHARACTERS = 6000
REPLIES, REPLY_COLUMNS = "replies.json", ("step", "question", "reply", "reward")
CLIENT_DEFAULTS = {
    # Otherwise one call to a server that is down is retried for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    # It would print each run's address, with the server's password in it.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# Without it, the UI opens on its pages for LLM applications.
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}


@contextmanager
def store_errors() -> Iterator[None]:
    """Whatever goes wrong with the store becomes one line that holds no password."""
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    try:
        yield
    except ReflectoryError:
        raise
    except Exception as error:  # each database driver and file store has errors of its own
        raise ReflectoryError(f"MLflow: {about_the_store(error, tracking_uri())}") from None


class Tracker:
    def __init__(self, repair: bool = False) -> None:
        for name, value in CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        state, uri = layout.local_state(), tracking_uri()
        # Stages that run side by side take turns, or two would make the same run.
        self.lock = FileLock(state / "locks" / "mlflow")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "reflectory"
        with self.lock:
            file = sqlite_file(uri)
            self.was_repaired = file is not None and make_ready(file, repair)
            mlflow.set_tracking_uri(uri)
            self.client = mlflow.MlflowClient()
            if (found := self.client.get_experiment_by_name(name)) is None:
                # A server chooses the place itself; a database would use the current folder.
                artifacts = (state / "mlflow-artifacts").resolve().as_uri()
                self.experiment: str = self.client.create_experiment(
                    name, artifacts if is_database(uri) else None, FOR_TRAINING
                )
            else:
                self.experiment = found.experiment_id
                if found.lifecycle_stage == "deleted":
                    self.client.restore_experiment(self.experiment)

    @property
    def runs_page(self) -> str:
        """What follows the UI's address to open it on the runs."""
        return f"/#/experiments/{self.experiment}/runs?workflowType=machine_learning"

    def send_outbox(self, records: list[Record]) -> list[Record]:
        """Send the attempts that have ended, oldest first, and return them."""
        with self.lock:
            ended = {path: has_ended(path.stem) for path in outbox().glob("*.json")}
            waiting, sent = {path: Record.load(path) for path in ended}, []
            for path, record in sorted(waiting.items(), key=lambda item: item[1].started):
                if record.status == "RUNNING" and ended[path]:  # it died with its uploader
                    record.status, record.ended = "KILLED", path.stat().st_mtime
                if record.status != "RUNNING":
                    self.send(record, records)
                    path.unlink()
                    sent.append(record)
            return sent

    def send(self, record: Record, records: list[Record], again: bool = False) -> Any:
        """Return the record's run. `records` tell which stages made its inputs.

        A run is closed last, so one that is still open is completed by the next call. `again`
        goes over a closed one too, which a damaged store may have kept only a part of.
        """
        with self.lock:
            run = self.find(record) or self._create(record)
            if run.info.status != "RUNNING" and not again:
                return run
            run_id = run.info.run_id
            sent = 0 if again else int(run.data.tags.get("steps_sent", 0))
            self.client.log_batch(run_id, metrics=[*_curves(record, sent), *_metrics(record)])
            tags = {**record.tags, "steps_sent": max(len(record.history), sent)}
            self.client.log_batch(
                run_id, tags=[entities.RunTag(k, scrubbed(str(v))) for k, v in tags.items()]
            )
            if record.status != "RUNNING":
                # Params cannot be changed once logged, and only now have their defaults.
                params = [param for param in _params(record) if param.key not in run.data.params]
                self.client.log_batch(run_id, params=params)
                self._link_inputs(run, record, records)
                self._link_outputs(run, record)
                self._log_replies(run_id, record)
                self.client.set_terminated(run_id, record.status, _milliseconds(record.ended))
            return self.client.get_run(run_id)

    def find(self, record: Record) -> Any:
        runs = self.client.search_runs([self.experiment], f"tags.attempt = '{record.attempt}'")
        return runs[0] if runs else None

    def search(self, condition: str, deleted_too: bool = False) -> Iterator[Any]:
        view = entities.ViewType.ALL if deleted_too else entities.ViewType.ACTIVE_ONLY
        return every_page(partial(self.client.search_runs, [self.experiment], condition, view))

    def logged_model(self, model_id: str) -> Any:
        """None if a user has deleted it."""
        try:
            return self.client.get_logged_model(model_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def model_made_by(self, run: Any, path: str | None = None) -> Any:
        """A user may have logged models to the run too. Only its path finds a teacher's seed."""
        outputs = run.outputs.model_outputs if run.outputs else []
        models = (self.logged_model(output.model_id) for output in outputs)
        for model in (model for model in models if model and "dvc_hash" in model.tags):
            own = Path(model.tags["dvc_path"])
            if own == (Path(path) if path else layout.output_of(own)):
                return model
        return None

    def log_model(self, run: Any, path: str, dvc_hash: str) -> Any:
        """The run's model, which is known by its hash and holds no weights."""
        if model := self.model_made_by(run, path):
            return model
        run_id, tags = run.info.run_id, {"dvc_path": path, "dvc_hash": dvc_hash}
        for unlinked in self.client.search_logged_models(
            [self.experiment], f"source_run_id = '{run_id}' AND tags.dvc_hash = '{dvc_hash}'"
        ):
            if unlinked.status == "READY":  # an earlier call was interrupted
                model = unlinked
            else:
                self.client.delete_logged_model(unlinked.model_id)
        model = model or mlflow.create_external_model(
            Path(path).name, source_run_id=run_id, tags=tags, experiment_id=self.experiment
        )
        self.client.log_outputs(run_id, [entities.LoggedModelOutput(model.model_id, 0)])
        return model

    def _create(self, record: Record) -> Any:
        tags = {
            "attempt": record.attempt,
            "fingerprint": record.fingerprint,
            "stage": record.kind,
            "entry": record.stage.partition("@")[2].partition("-")[0],
            **{f"code.{name}": value for name, value in record.code.items()},
        }
        return self.client.create_run(
            self.experiment, _milliseconds(record.started), tags, record.stage
        )

    def _log_replies(self, run_id: str, record: Record) -> None:
        """As a table: those that the console showed, and the report's samples."""
        replies = [*record.replies, *map(as_reply, record.specimens)]
        rows = {tuple(reply[column] for column in REPLY_COLUMNS): None for reply in replies}
        if rows:
            table = {"columns": REPLY_COLUMNS, "data": sorted(rows, key=lambda row: row[0])}
            # `log_table` would append to the table when a run is sent again, and needs pandas.
            self.client.log_dict(run_id, table, REPLIES)
            shown_as = json.dumps([{"path": REPLIES, "type": "table"}])
            self.client.set_tag(run_id, "mlflow.loggedArtifacts", shown_as)

    def _link_inputs(self, run: Any, record: Record, records: list[Record]) -> None:
        run_id = run.info.run_id
        linked = {used.model_id for used in run.inputs.model_inputs} if run.inputs else set()
        for path, dvc_hash in (_models_behind_data(record, records) | record.inputs).items():
            maker = producer(records, path, dvc_hash) if layout.is_model(path) else None
            # A model that came from the cache may be new to this store.
            model = self.model_made_by(self.send(maker, records), path) if maker else None
            if model is None:
                self.client.log_inputs(run_id, [_dataset(path, dvc_hash, "input")])
            elif model.model_id not in linked:
                self.client.log_inputs(run_id, models=[entities.LoggedModelInput(model.model_id)])

    def _link_outputs(self, run: Any, record: Record) -> None:
        for path, dvc_hash in record.outputs.items():
            if layout.is_model(path):
                self.log_model(run, path, dvc_hash)
            else:
                self.client.log_inputs(run.info.run_id, [_dataset(path, dvc_hash, "output")])


def every_page(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def _models_behind_data(record: Record, records: list[Record]) -> dict[str, str]:
    """Those that wrote the traces and mined data which the stage read."""
    models: dict[str, str] = {}
    for path, dvc_hash in record.inputs.items():
        maker = producer(records, path, dvc_hash)
        if maker and maker.kind in ("trace", "mine"):
            models |= _models_behind_data(maker, records)
            models |= {name: known for name, known in maker.inputs.items() if layout.is_model(name)}
    return models


def _dataset(path: str, dvc_hash: str, context: str) -> Any:
    digest = dvc_hash.rpartition(":")[2]  # with its kind, a hash of code is too long for MLflow
    dataset = entities.Dataset(path[-500:], digest, "local", json.dumps({"uri": path}))
    return entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", context)])


def _curves(record: Record, sent: int) -> Iterator[Any]:
    clock = record.started + sum(row.get("seconds", 0) for row in record.history[:sent])
    for step, row in enumerate(record.history[sent:], sent + 1):
        clock += row.get("seconds", 0)
        for name, value in row.items():
            yield entities.Metric(legal_name(name), value, _milliseconds(clock), step)


def _metrics(record: Record) -> Iterator[Any]:
    when = _milliseconds(record.ended or record.started)
    costs = cost_metrics(record) if record.status == "FINISHED" else {}
    for name, value in (record.metrics | costs).items():
        yield entities.Metric(legal_name(name), value, when, 0)


def _params(record: Record) -> Iterator[Any]:
    # "students.ARM.training.steps" becomes "training.steps", so that arms line up in columns.
    pending = [
        ("" if "." in key and isinstance(value, dict) else key, value)
        for key, value in record.params.items()
    ]
    while pending:
        key, value = pending.pop()
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            pending += [(f"{key}.{part}".lstrip("."), inner) for part, inner in value.items()]
        else:
            yield entities.Param(legal_name(key), scrubbed_param(key, value)[:MAX_PARAM_CHARACTERS])


def legal_name(name: str) -> str:
    """One illegal name would make MLflow reject every value sent with it."""
    name = re.sub(r"[^\w .:/-]", "_", name.replace("@", "_at_"))
    return "/".join(part if part.strip(".") else "_" for part in name[:250].split("/"))


def _milliseconds(seconds: float | None) -> int:
    return int(1000 * (seconds or 0))
