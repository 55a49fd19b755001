"""Turning an address in MLflow's registry into a folder that loads.

MLflow holds a model's weights only if `reflectory register` stored them. A version that was
registered in any other way names a logged model, whose hash finds the weights in DVC.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository

from reflectory.errors import ReflectoryError
from reflectory.storage import write_text
from reflectory.workspace import layout
from reflectory.workspace.outputs.cached import copy_by_hash
from reflectory.workspace.outputs.new_folders import move_content
from reflectory.workspace.tracking.tracker import Tracker, every_page

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
BASE, BASE_KEY = "base", "base_model_name_or_path"


def base_of(folder: Path) -> str | None:
    """The path of the model that this folder is an adapter for, if it is one."""
    config = folder / ADAPTER_CONFIG
    return json.loads(config.read_bytes())[BASE_KEY] if config.is_file() else None


def download(tracker: Tracker, uri: str, scratch: Path, destination: Path) -> None:
    """Fill `scratch` with a model that will load once it is at `destination`."""
    location = ModelsArtifactRepository.get_underlying_uri(uri)
    model = _logged_model_at(tracker, location)
    _copy_files(uri, location, model.tags if model else {}, scratch)
    if (scratch / layout.NAMED_PAIR).exists():
        raise ReflectoryError(f"{uri} only names two other models. Register one of those.")
    if model and (seeds := sorted(run.name for run in scratch.glob(f"{model.name}-*/"))):
        raise ReflectoryError(f"{uri} holds several seeds. Register one of {', '.join(seeds)}.")
    base = base_of(scratch)
    if base and layout.is_model(base):  # a workspace may hold other weights at that path by now
        for path in scratch.rglob(ADAPTER_CONFIG):  # each repeat has its own
            config = json.loads(path.read_bytes()) | {BASE_KEY: str(destination / BASE)}
            write_text(path, json.dumps(config, indent=2))
        inputs = _inputs_of(tracker, tracker.client.get_run(model.source_run_id)) if model else {}
        if base not in inputs:
            raise ReflectoryError(f"MLflow cannot tell which {base} the adapter {uri} is for.")
        _copy_files(f"the base of {uri}", *inputs[base], scratch / BASE)
        base = str(scratch / BASE)
    _require_loading(uri, scratch, base)


def hashes_to_keep(tracker: Tracker) -> Iterator[str]:
    """Of the folders that `download` would need from DVC for some registered version."""
    for version in every_page(tracker.client.search_model_versions):
        if "dvc_hash" in version.tags:
            continue  # `reflectory register` has stored its weights
        model = _logged_model_at(tracker, version.source or "")
        if model and "dvc_hash" in model.tags:
            yield model.tags["dvc_hash"]
            run = tracker.client.get_run(model.source_run_id)
            if run.data.params.get("adapter.merge") == "False":
                for path, (_, tags) in _inputs_of(tracker, run).items():
                    if layout.is_model(path) and layout.entry_of(path) == run.data.tags["start"]:
                        yield tags["dvc_hash"]


def _logged_model_at(tracker: Tracker, location: str) -> Any:
    if found := re.search(r"\bm-[0-9a-f]{32}\b", location):
        return tracker.logged_model(found[0])
    if found := re.match(r"runs:/+(\w+)", location):
        return tracker.model_made_by(tracker.client.get_run(found[1]))
    return None


def _inputs_of(tracker: Tracker, run: Any) -> dict[str, tuple[str | None, dict[str, str]]]:
    """By path: the location and tags of what was there when the run read it."""
    datasets = (used.dataset for used in run.inputs.dataset_inputs)
    models = filter(None, (tracker.logged_model(used.model_id) for used in run.inputs.model_inputs))
    return {
        **{
            data.name: (None, {"dvc_path": data.name, "dvc_hash": data.digest}) for data in datasets
        },
        **{
            model.tags.get("dvc_path", ""): (model.artifact_location, model.tags)
            for model in models
        },
    }


def _copy_files(what: str, location: str | None, tags: dict[str, str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    try:
        if location:
            get_artifact_repository(location).download_artifacts("", str(folder))
    except (MlflowException, OSError):  # as when the workspace has moved since
        if "dvc_hash" not in tags:
            raise
        shutil.rmtree(folder)
    else:
        if _bring_model_to_top(folder):
            return
    if "dvc_hash" not in tags:
        raise ReflectoryError(f"{what} holds no transformers model: it has no {CONFIG}.")
    if not copy_by_hash(Path(tags["dvc_path"]), tags["dvc_hash"], folder):
        raise ReflectoryError(
            f"MLflow has no weights for {what}, and DVC has none here for {tags['dvc_path']} with "
            f"the hash {tags['dvc_hash']}. Fetch it in a workspace that has them, or run "
            "`reflectory register` there, which stores the weights in MLflow."
        )


def _bring_model_to_top(folder: Path) -> bool:
    """Whether there is one. MLflow's own flavour keeps it and its tokenizer in subfolders."""
    for names in ((CONFIG, ADAPTER_CONFIG), ("tokenizer_config.json",)):
        found = [path.parent for name in names for path in folder.rglob(name)]
        if found and folder not in found:
            nearest = min(found, key=lambda path: (len(path.parts), path))
            move_content(nearest, folder)
            os.removedirs(nearest)
    return (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()


def _require_loading(uri: str, folder: Path, base: str | None) -> None:
    from peft import load_peft_weights

    from reflectory.engine.loading.pretrained import load_network, load_tokenizer

    try:
        load_tokenizer(folder)
        if base:
            load_peft_weights(str(folder), "cpu", local_files_only=True)
        if not base or Path(base).is_dir():  # any other is on the Hub
            load_network(Path(base or folder), "auto")
    except Exception as error:  # peft raises errors of each file format's library
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ReflectoryError(f"{uri} does not load, so it was not fetched: {reason}") from error
