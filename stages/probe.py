"""Measure what an arm's private context does for its starting model."""

from reflectory.evaluation.probes import Probe, probe_metrics
from reflectory.methods.arms import Arm
from reflectory.storage import write_json
from reflectory.tasks.curation import read_split
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    arm, probe = stage.settings(Arm, f"students.{stage.key}"), stage.settings(Probe, "probe")
    problems = arm.chosen_from(read_split(layout.CURATED, "train"), resources)
    found = [
        probe.measure(resources.model(arm.start), problems, bank)
        for phase in arm.schedule
        for bank in phase.method.context_banks(resources)
    ]
    write_json(layout.PROBES / f"{stage.key}.json", {"probes": found})
    stage.record.metrics |= probe_metrics(found)
