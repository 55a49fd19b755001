"""Commands that talk to MLflow on the user's behalf: catching up, registering and fetching."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from reflectory.errors import ReflectoryError
from reflectory.workspace import layout
from reflectory.workspace.lineage import find_models
from reflectory.workspace.pipeline import dvc_hash
from reflectory.workspace.records import workspace_records
from reflectory.workspace.tracking import Tracker


@contextmanager
def _connected() -> Iterator[Tracker]:
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "600")  # weights take a while
    try:
        yield Tracker()
    except MlflowException as error:
        raise ReflectoryError(f"MLflow: {error.message[:400]}") from error


def sync_records() -> str:
    layout.require_workspace()
    records = workspace_records()
    with _connected() as tracker:
        tracker.send_outbox(records)
        for record in records:
            tracker.send(record, records)
            tracker.share_scores(record, records)  # an undone edit may have left others
    return f"MLflow is up to date with all {len(records)} of this workspace's stages."


def register_model(model: str, name: str | None) -> str:
    records = workspace_records()
    found = find_models(model, records)
    if len(found) > 1:
        raise ReflectoryError(f"Choose one seed: {', '.join(Path(path).name for path in found)}.")
    [(path, record)] = found.items()
    folder, name = Path(path), name or Path(path).name.partition("-")[0]
    if (folder / layout.NAMED_PAIR).exists():
        raise ReflectoryError(f"'{model}' only names two other models. Register one of those.")
    if not folder.is_dir() or dvc_hash(folder) != record.outputs[path]:
        raise ReflectoryError(f"{path} is not as {record.stage} wrote it. Run `dvc checkout`.")
    with _connected() as tracker:
        run = tracker.send(record, records)
        logged = tracker.client.get_logged_model(run.outputs.model_outputs[0].model_id)
        if logged.artifact_location.startswith("file:"):
            # Links take no space, and outlast both a rerun and `reflectory clean`.
            target = local_file_uri_to_path(logged.artifact_location)
            shutil.copytree(folder, target, copy_function=_link_or_copy, dirs_exist_ok=True)
        else:
            tracker.client.log_model_artifacts(logged.model_id, path)
        tags = {"dvc_path": path, "dvc_hash": record.outputs[path]}
        version = mlflow.register_model(logged.model_uri, name, tags=tags).version
    return f"Registered {path} as models:/{name}/{version}"


def _link_or_copy(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def fetch_model(uri: str, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise ReflectoryError(f"{folder} is not empty. Choose a new folder.")
    if not uri.startswith("models:/"):
        raise ReflectoryError(f"'{uri}' is not a registry address such as models:/NAME/1.")
    with _connected():
        mlflow.artifacts.download_artifacts(uri, dst_path=os.fspath(folder))
