"""Make the train, validation and test sets."""

from reflectory.progress import note_counts
from reflectory.tasks.data.curation import DataSettings, curate
from reflectory.workspace import layout
from reflectory.workspace.config.lengths import Lengths
from reflectory.workspace.stages.stage import running_stage

with running_stage() as stage:
    settings = stage.settings(DataSettings, "data")
    counts = curate(settings, layout.CURATED, Lengths(stage.inputs.limits))
    stage.record.metrics |= counts
    note_counts(counts)
