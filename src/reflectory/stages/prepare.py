"""The `prepare` stage."""

from reflectory.engine.loading.pretrained import chat_of, save_as_tested, wrap
from reflectory.progress import note
from reflectory.storage import write_json
from reflectory.tasks.data.splits import read_split
from reflectory.workspace import layout
from reflectory.workspace.config.starting_models import StartingModel
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.warm_start import warm_up

__all__ = ["prepare_model"]


def prepare_model(stage: Stage) -> None:
    """Save one entry of `models`, after its warm start if it has one."""
    out = layout.LAYERS["models"] / stage.key
    with model_resources(stage) as resources:
        start = stage.settings(StartingModel, f"models.{stage.key}")
        network, tokenizer, source = start.load(read_split(layout.CURATED, "train"))
        if start.warm_start:
            policy = wrap(network.float(), tokenizer, resources.chat, stage.key, resources.dtype)
            warm_up(stage, resources, start, policy, out)
        else:
            save_as_tested(network, chat_of(network, tokenizer, resources.chat), out)
    write_json(out / "origin.json", source)
    stage.record.tags |= source
    if source and start.revision != source["revision"]:
        note(f"To pin {start.hub} for others, set `revision: {source['revision']}`.")
