"""Bring MLflow up to date with results that DVC took from its cache.

A stage that runs logs itself, so this has work to do only where no stage ran.
"""

from reflectory.stages.track import update_mlflow

update_mlflow()
