"""The `mine` stage."""

from reflectory.mining.kinds import Miner
from reflectory.mining.traces import write_counts
from reflectory.workspace import layout
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage

__all__ = ["mine_traces"]


def mine_traces(stage: Stage) -> None:
    """Make one entry of `mined` from the traces that it names."""
    out = layout.LAYERS["mined"] / stage.key
    with model_resources(stage) as resources:
        counts = stage.settings(Miner, f"mined.{stage.key}").run(resources, out)
    write_counts(out, counts)
    stage.record.metrics |= counts
