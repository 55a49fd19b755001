"""Measuring drift in an evaluation stage."""

from collections.abc import Mapping
from pathlib import Path

import torch

from reflectory.engine.loading.resources import Resources
from reflectory.evaluation.drift import DRIFT, Drift, StartReplies, read_drifts, summarise_drift
from reflectory.progress import note
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.dvc_repo import dvc_hash
from reflectory.workspace.stages.stage import Stage


def store_drift(stage: Stage, resources: Resources, start: Path, runs: Mapping[Path, Path]) -> None:
    """`runs` has the folder of each trained model's responses, by the model's own."""
    drift = stage.settings(Drift, "drift")
    try:
        if not (replies := _replies_of(start, drift, stage, resources)):
            return
        for run, responses in runs.items():
            write_json(responses / DRIFT, replies.drift_of(resources.frozen(run, run.name)))
    except torch.OutOfMemoryError:
        # A server may have spread it over several GPUs, and its test must not be lost for this.
        note(f"The drift of {stage.key} is not measured: the model does not fit on one GPU.")
        return
    found = summarise_drift(read_drifts([*runs.values()]))
    stage.record.metrics |= {"drift/kl": found["value"], "drift/changed": found["changed"]}


def _replies_of(
    start: Path, drift: Drift, stage: Stage, resources: Resources
) -> StartReplies | None:
    """They are the same for every model of that start, so the first stage keeps them."""
    settings = drift.model_dump(), resources.chat.template_options, resources.precision
    key = digest([dvc_hash(start), settings, stage.record.code["hash"]])
    if (path := layout.local_state() / "drift" / f"{key}.pt").exists():
        return StartReplies.load(path)
    if replies := drift.replies_of(resources.frozen(start, start.name)):
        replies.save(path)
    return replies
