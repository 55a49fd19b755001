"""The `track` stage."""

from reflectory.workspace.stages.stage import uploading_to_mlflow
from reflectory.workspace.tracking.records import are_shown, workspace_records

__all__ = ["update_mlflow"]


def update_mlflow() -> None:
    """Send MLflow the workspace's present results, unless it shows exactly those already."""
    if not are_shown(workspace_records()):
        with uploading_to_mlflow():
            pass
