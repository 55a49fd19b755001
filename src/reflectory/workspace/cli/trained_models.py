"""Finding the model that a command names, and saving one with its adapter merged in."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from reflectory.engine.generation.variants import DECODING
from reflectory.engine.loading.lora import adapter_base
from reflectory.engine.loading.pretrained import load_network, load_tokenizer, save_folder
from reflectory.errors import ReflectoryError
from reflectory.mining.heuristics import HEURISTICS
from reflectory.progress import note
from reflectory.runs.hashing import folder_hash
from reflectory.runs.models import model_folder
from reflectory.runs.output import read_record
from reflectory.workspace import layout
from reflectory.workspace.outputs.new_folders import written_whole
from reflectory.workspace.tracking.lineage import find_model
from reflectory.workspace.tracking.records import producer, workspace_records


def folder_of(name: str) -> Path:
    """A folder comes first, then a model of this workspace, and then one on the Hub."""
    if layout.PARAMS.is_file() and "/" not in name and not Path(name).is_dir():
        name, _ = find_model(name, workspace_records())
    folder = model_folder(name)
    # An adapter is right only on the weights that it was trained on.
    if adapter_base(folder) and (start := _start_in_workspace(folder)) and start.has_changed:
        raise ReflectoryError(
            f"'{name}' is an adapter for {start.folder}, which has changed since. Run `dvc repro`."
        )
    return folder


def start_of(folder: Path) -> Path | None:
    """The model that this one was trained from, if that is known and is still as it was."""
    if start := read_record(folder).get("start"):  # `train` made it
        try:
            if folder_hash(earlier := model_folder(start["name"])) == start["hash"]:
                return earlier
        except ReflectoryError:
            pass
        note(f"Its start, {start['name']}, is gone or has changed.")
        return None
    if (own := _start_in_workspace(folder)) and own.has_changed:
        note(f"Its start, {own.folder}, has changed. Run `dvc repro`.")
        return None
    return own.folder if own else None


class _Start(NamedTuple):
    folder: Path
    has_changed: bool


def _start_in_workspace(folder: Path) -> _Start | None:
    records = workspace_records()
    for maker in (r for r in records if folder in (Path(path).resolve() for path in r.outputs)):
        for path, dvc_hash in maker.inputs.items():
            if layout.is_model(path) and layout.entry_of(path) == maker.tags.get("start"):
                return _Start(Path(path), has_changed=not producer(records, path, dvc_hash))
    return None


def merge_adapter(name: str, out: Path) -> None:
    if not adapter_base(folder := folder_of(name)):
        raise ReflectoryError(f"'{name}' is a whole model already, in {folder}.")
    from transformers import GenerationConfig

    with written_whole(out) as scratch:
        network = load_network(folder, torch.float32)
        if (folder / "generation_config.json").is_file():  # peft's own folders have none
            network.generation_config = GenerationConfig.from_pretrained(folder)
        save_folder(network, load_tokenizer(folder), scratch)
        for aid in filter(Path.exists, (folder / DECODING, folder / HEURISTICS)):
            shutil.copyfile(aid, scratch / aid.name)
