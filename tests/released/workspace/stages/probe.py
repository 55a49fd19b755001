"""Say whether an arm's signal is worth training on."""

from reflectory.evaluation.probes import Probe, probe_metrics
from reflectory.methods.arms import Student
from reflectory.progress import note
from reflectory.storage import write_json
from reflectory.tasks.curation import read_split
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    arm, probe = stage.settings(Student, f"students.{stage.key}"), stage.settings(Probe, "probe")
    problems = arm.chosen_from(read_split(layout.CURATED, "train"), resources)
    probed = probe.run(arm, problems, resources)
    write_json(layout.PROBES / f"{stage.key}.json", probed)
    stage.record.metrics |= probe_metrics(probed)
    stage.record.tags["verdict"] = probed["verdict"]
    note(f"{stage.key}: {probed['advice']}")
