"""Mine one entry, such as golden negatives or skills, from stored attempts."""

from reflectory.mining.kinds import Miner
from reflectory.mining.traces import write_counts
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    out = layout.LAYERS["mined"] / stage.key
    counts = stage.settings(Miner, f"mined.{stage.key}").run(resources, out)
    write_counts(out, counts)
    stage.record.metrics |= counts
