"""The `audit` stage."""

from dataclasses import asdict
from pathlib import Path

from reflectory.evaluation.audits.base import Auditing, Subject
from reflectory.evaluation.audits.kinds import AnyAudit
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.storage import write_json
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.workspace import layout
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage

__all__ = ["run_audit"]


def run_audit(stage: Stage) -> None:
    """Carry out one entry of `audits`, on its arms and their starts."""
    with model_resources(stage) as resources:
        audit = stage.settings(AnyAudit, f"audits.{stage.key}")
        evaluation = stage.settings(Evaluation, "evaluation")
        subjects = _subjects(stage.inputs.folders)
        findings = audit.run(
            Auditing(subjects, resources, evaluation, read_benchmarks(layout.CURATED))
        )
    stored = {"kind": audit.kind, "findings": [*map(asdict, findings)]}
    write_json(layout.AUDITS / f"{stage.key}.json", stored)
    stage.record.metrics["audit/found"] = sum(finding.is_found for finding in findings)


def _subjects(folders: dict[str, str]) -> list[Subject]:
    """From the plan's names, which `Recipe.audited` explains."""
    runs: dict[tuple[str, str], dict[Path, None]] = {}
    for alias, folder in folders.items():
        if alias.count("/") == 2:
            start, name, _ = alias.split("/")
            own = (Path(folder) / run for run in layout.runs_in(Path(folder)))
            runs.setdefault((start, name), {}).update(dict.fromkeys(own))
    return [Subject(name, [*own], start or None) for (start, name), own in runs.items()]
