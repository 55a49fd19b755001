"""Mine golden negatives, hindsight skills or pass rates from stored attempts."""

from reflectory.mining.kinds import Miner
from reflectory.progress import note_counts
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    out = layout.LAYERS["mined"] / stage.key
    counts = stage.settings(Miner, f"mined.{stage.key}").run(resources, out)
    write_json(out / "counts.json", {"counts": counts})
    stage.record.metrics |= counts
    note_counts(counts)
