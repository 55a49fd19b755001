"""Bring MLflow up to date with results that DVC took from its cache, where no stage ran."""

from reflectory.workspace.commands import user_errors
from reflectory.workspace.stages.stage import uploading_to_mlflow
from reflectory.workspace.tracking.records import are_shown, workspace_records

with user_errors():
    if not are_shown(workspace_records()):
        with uploading_to_mlflow():
            pass
