"""The `report` stage."""

from reflectory.evaluation.report.cautions import ONE_SEED, has_one_seed
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.rows import metrics_in
from reflectory.progress import note
from reflectory.workspace import layout
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.results import print_results, read_verdicts
from reflectory.workspace.stages.outdated import OUTDATED, outdated_entries, without
from reflectory.workspace.stages.report_inputs import (
    gather_audits,
    gather_counts,
    gather_probes,
    gather_subjects,
)
from reflectory.workspace.stages.stage import Stage

__all__ = ["make_report", "print_results"]

LONGEST_TAG = 5000  # characters that every MLflow store takes


def make_report(stage: Stage) -> None:
    """Write the summary, the page and the plots from every model's stored replies."""
    recipe, notice = load_recipe(), ""
    if outdated := outdated_entries(recipe):
        recipe, notice = without(outdated, recipe), OUTDATED.format(", ".join(outdated))
        note(notice)
    found = gather_subjects(recipe), gather_probes(recipe), gather_counts(recipe)
    rows = write_report(layout.REPORTS, *found, gather_audits(recipe), notice)
    for row in rows:
        for key, value in metrics_in(row).items():
            stage.record.metrics[f"{row['name']}/{row['benchmark']}/{key}"] = value
    # MLflow shows this tag as the run's description. If it is cut, the note on seeds must stay.
    sentences = dict.fromkeys([*[ONE_SEED] * has_one_seed(rows), *read_verdicts()])
    stage.record.tags["mlflow.note.content"] = "\n\n".join(sentences)[:LONGEST_TAG]
