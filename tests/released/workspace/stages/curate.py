"""Make the train, validation and test sets."""

from reflectory.progress import note_counts
from reflectory.tasks.curation import DataSettings, curate
from reflectory.workspace import layout
from reflectory.workspace.stage import running_stage

with running_stage() as stage:
    counts = curate(stage.settings(DataSettings, "data"), layout.CURATED)
    stage.record.metrics |= counts
    note_counts(counts)
