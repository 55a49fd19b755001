"""The `track` stage."""

from reflectory.workspace.tracking.records import are_shown, workspace_records
from reflectory.workspace.tracking.uploading import uploading_to_mlflow

__all__ = ["update_mlflow"]


def update_mlflow() -> None:
    """Send MLflow the workspace's present results, unless it shows exactly those already."""
    if not are_shown(workspace_records()):
        with uploading_to_mlflow():
            pass
