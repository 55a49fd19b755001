"""The `probe` stage."""

from typing import Any

from reflectory.progress import note
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.stages.stage import Stage

__all__ = ["probe_arm"]

_SWITCHED_OFF = {
    "verdict": "not_probed",
    "advice": "Probes are switched off.",
    "findings": [],
    "cost": {},
}


def probe_arm(stage: Stage) -> None:
    """Measure one arm's training signal on its starting model, unless `probe` is false."""
    # DVC makes this stage for every arm whatever `probe` says, so it has to write its file.
    probed = _SWITCHED_OFF if stage.inputs.params["probe"] is False else _measure(stage)
    write_json(layout.PROBES / f"{stage.key}.json", probed)
    stage.record.tags["verdict"] = str(probed["verdict"])
    note(f"{stage.key}: {probed['advice']}")


def _measure(stage: Stage) -> dict[str, Any]:
    # These import torch, which takes seconds.
    from reflectory.evaluation.probes.probe import Probe, probe_metrics
    from reflectory.methods.arms import Student
    from reflectory.tasks.data.splits import read_split
    from reflectory.workspace.stages.model_stage import model_resources

    with model_resources(stage) as resources:
        arm = stage.settings(Student, f"students.{stage.key}")
        problems = arm.chosen_from(read_split(layout.CURATED, "train"), resources)
        probed = stage.settings(Probe, "probe").run(arm, problems, resources)
    stage.record.metrics |= probe_metrics(probed)
    return probed
