"""Keeping MLflow's scores and costs equal to those of the workspace as it stands.

A model outlives its evaluations: it is tested again when `evaluation` or a benchmark changes, and
DVC may bring an earlier result back. MLflow's API can add a metric, and cannot take one away.
"""

import math
import os
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import entities
from sqlalchemy import NullPool, column, create_engine, table

from reflectory.workspace import layout
from reflectory.workspace.tracking.costs import TRAINING_STAGES, charged_cost, cost_metrics
from reflectory.workspace.tracking.records import Record, note_shown, producer
from reflectory.workspace.tracking.store import is_database, tracking_uri
from reflectory.workspace.tracking.tracker import Tracker, legal_name

SCORE = "test/", "drift/"
# Each of MLflow's tables of metrics, with its columns for the run and for the metric's name.
METRIC_TABLES = {
    "metrics": ("run_uuid", "key"),
    "latest_metrics": ("run_uuid", "key"),
    "logged_model_metrics": ("run_id", "metric_name"),
}


class ScoreSync:
    def __init__(self, tracker: Tracker, records: list[Record]) -> None:
        self.tracker, self.client, self.records = tracker, tracker.client, records
        self.can_erase = is_database(tracking_uri())

    def sync_all(self) -> None:
        runs = [self._sync(record) for record in self.records]
        if not _in_a_trial():
            self._mark_current(runs)
        note_shown(self.records)

    def sync_some(self, records: list[Record]) -> None:
        note_shown([])
        for record in records:
            self._sync(record)

    def _sync(self, record: Record) -> Any:
        """Send a record of the workspace, with all that follows from it. Return its run."""
        with self.tracker.lock:
            run = self.tracker.send(record, self.records)
            costs = cost_metrics(record)
            if record.kind in TRAINING_STAGES:
                costs |= {f"cost/{k}": v for k, v in charged_cost(record, self.records).items()}
            self._replace(run, _differing(costs | _scores(record), run.data.metrics))
            if record.kind.startswith("evaluate"):
                for path in filter(layout.is_model, record.inputs):
                    maker = producer(self.records, path, record.inputs[path])
                    if maker and _may_score(record, maker):
                        self._sync_scores(record, self.tracker.send(maker, self.records))
            return run

    def _sync_scores(self, evaluation: Record, run: Any) -> None:
        """On the run that made the model, beside its params and curves, and on the model."""
        scores = _scores(evaluation)
        model = self.tracker.model_made_by(run)
        changed = _differing(scores, run.data.metrics)
        if model and self.can_erase:
            for name, score in scores.items():
                if [m.value for m in model.metrics or () if m.key == name] != [score]:
                    changed[name] = score
        outdated = {
            name: math.nan
            for name, value in run.data.metrics.items()
            if name.startswith(SCORE) and name not in scores and name in self._every_score
            if self.can_erase or not math.isnan(value)
        }
        self._replace(run, changed | outdated, model)
        if model:
            self._tag(model, {} if self.can_erase else scores)

    def _tag(self, model: Any, scores: dict[str, float]) -> None:
        """A model's page lists every value that a metric ever had, so on a server it gets tags."""
        # A server cannot delete a tag with a slash in its name.
        tags = {f"score.{name.replace('/', '.')}": str(score) for name, score in scores.items()}
        for name in model.tags.keys() - tags.keys():
            if name.startswith(("score.test.", "score.drift.")):
                self.client.delete_logged_model_tag(model.model_id, name)
        if not tags.items() <= model.tags.items():
            self.client.set_logged_model_tags(model.model_id, tags)

    @cached_property
    def _every_score(self) -> set[str]:
        """The names that our evaluations have used. Any other is a metric of the user's."""
        runs = self.tracker.search("tags.stage LIKE 'evaluate%'", deleted_too=True)
        return {name for run in runs for name in run.data.metrics}

    def _replace(self, run: Any, metrics: dict[str, float], model: Any = None) -> None:
        """NaN takes a metric away. On a server, that is the nearest there is to erasing it."""
        run_id, now, model_id = run.info.run_id, int(1000 * time.time()), None
        if self.can_erase:
            if metrics:
                _erase(run_id, set(metrics))
            metrics = {name: value for name, value in metrics.items() if not math.isnan(value)}
            model_id = model.model_id if model else None
        self.client.log_batch(
            run_id, [entities.Metric(k, v, now, 0, model_id=model_id) for k, v in metrics.items()]
        )

    def _mark_current(self, runs: list[Any]) -> None:
        """Other workspaces may share the experiment."""
        ours = {Path.cwd().name, *(run.data.tags.get("workspace") for run in runs)}
        current = {run.info.run_id for run in runs}
        for run in self.tracker.search("tags.current = 'true'"):
            if run.info.run_id not in current and run.data.tags.get("workspace") in ours:
                self.client.set_tag(run.info.run_id, "current", "false")
        for run in runs:
            if run.data.tags.get("current") != "true":
                self.client.set_tag(run.info.run_id, "current", "true")


def _scores(record: Record) -> dict[str, float]:
    return {legal_name(name): v for name, v in record.metrics.items() if name.startswith(SCORE)}


def _differing(wanted: dict[str, float], shown: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in wanted.items() if shown.get(name) != value}


def _may_score(evaluation: Record, maker: Record) -> bool:
    """A trial may test the workspace's own models in other ways, and must leave their scores."""
    made_here = maker.tags.get("workspace") == Path.cwd().name
    same_point = maker.tags.get("sweep_point") == evaluation.tags.get("sweep_point")
    return not _in_a_trial() or (made_here and same_point)


def _in_a_trial() -> bool:
    """In a point of a sweep, or in the copy that DVC makes for an experiment."""
    here = Path.cwd().resolve()
    in_a_sweep = layout.SWEEP_POINT in os.environ or here.parent.parent.name == layout.SWEEPS.name
    return in_a_sweep or here != layout.lasting_root()


def _erase(run_id: str, names: set[str]) -> None:
    with create_engine(tracking_uri(), poolclass=NullPool).begin() as database:
        for name, (run, metric) in METRIC_TABLES.items():
            rows = table(name, column(run), column(metric))
            database.execute(rows.delete().where(rows.c[run] == run_id, rows.c[metric].in_(names)))
