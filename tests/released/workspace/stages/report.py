"""Compare every model with the one that it started from."""

from reflectory.evaluation.report import write_report
from reflectory.workspace import layout
from reflectory.workspace.gathering import gather_counts, gather_probes, gather_subjects
from reflectory.workspace.recipe import load_recipe
from reflectory.workspace.results import print_results
from reflectory.workspace.stage import running_stage

with running_stage() as stage:
    recipe = load_recipe()
    found = gather_subjects(recipe), gather_probes(recipe), gather_counts(recipe)
    for row in write_report(layout.REPORTS, *found):
        for key in row.keys() & {"accuracy", "gain", "gain_low", "gain_high"}:
            stage.record.metrics[f"{row['name']}/{row['benchmark']}/{key}"] = row[key]
print_results()
