"""The `trace` stage."""

from reflectory.methods.strategy_traces import Traces
from reflectory.mining.importing import ImportedTraces, import_traces
from reflectory.tasks.data.splits import read_split
from reflectory.workspace import layout
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage

__all__ = ["collect_traces"]


def collect_traces(stage: Stage) -> None:
    """Generate or import the attempts of one entry of `traces`, and grade them."""
    out = layout.LAYERS["traces"] / stage.key
    with model_resources(stage) as resources:
        traces = stage.settings(Traces, f"traces.{stage.key}")
        if isinstance(traces, ImportedTraces):
            stage.record.metrics |= import_traces(traces, layout.CURATED, out)
        else:
            stage.record.metrics |= traces.run(read_split(layout.CURATED, "train"), resources, out)
