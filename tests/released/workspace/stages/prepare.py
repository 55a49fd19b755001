"""Make a starting model."""

from reflectory.engine.loading import save_folder, wrap
from reflectory.progress import note
from reflectory.storage import write_json
from reflectory.tasks.curation import read_split
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage
from reflectory.workspace.starting_models import StartingModel
from reflectory.workspace.training_stage import warm_up

with model_stage() as (stage, resources):
    start = stage.settings(StartingModel, f"models.{stage.key}")
    out = layout.LAYERS["models"] / stage.key
    network, tokenizer, source = start.load(read_split(layout.CURATED, "train"))
    if start.warm_start:
        policy = wrap(network.float(), tokenizer, resources.chat, stage.key, resources.dtype)
        warm_up(stage, resources, start, policy, out)
    else:
        save_folder(network, tokenizer, out)
    write_json(out / "origin.json", source)
    stage.record.tags |= source
    if source and start.revision != source["revision"]:
        note(f"To pin {start.hub} for others, set `revision: {source['revision']}`.")
