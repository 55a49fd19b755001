"""The `curate` stage."""

from reflectory.progress import note_counts
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.workspace import layout
from reflectory.workspace.config.lengths import Lengths
from reflectory.workspace.stages.stage import Stage

__all__ = ["curate_problems"]


def curate_problems(stage: Stage) -> None:
    """Write the train, validation and test sets that the `data` block describes."""
    settings = stage.settings(DataSettings, "data")
    counts = curate(settings, layout.CURATED, Lengths(stage.inputs.limits))
    stage.record.metrics |= counts
    note_counts(counts)
