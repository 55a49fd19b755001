"""Models that are kept along the way, in folders that transformers loads.

They are written beside the checkpoints, where a resumed or extended run still has them after DVC
has emptied the stage's output. The result gets hard links, which take no further space.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from reflectory.engine import distributed
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.model import LanguageModel
from reflectory.progress import note
from reflectory.training.finished_runs import KEPT_MODELS


def kept_folder(parent: Path, step: int) -> Path:
    return parent / KEPT_MODELS / f"step-{step}"


def keep_model(policy: LanguageModel, folder: Path, merge: bool) -> None:
    def write() -> None:
        scratch = folder.with_name(f".{folder.name}.partial")
        for stale in (scratch, folder):  # of an attempt that was killed
            shutil.rmtree(stale, ignore_errors=True)
        save_model(policy, scratch, merge)
        scratch.rename(folder)
        note(f"Kept the model in {os.path.relpath(folder)}")

    distributed.once_per_machine(write)


def link_models(kept: dict[int, Path], result: Path) -> dict[int, Path]:
    """Make the result's kept models exactly these, and return where they are."""
    for stale in result.glob(f"{KEPT_MODELS}/step-[0-9]*"):
        shutil.rmtree(stale)
    linked = {step: kept_folder(result, step) for step in kept if kept[step].is_dir()}
    for step, folder in linked.items():
        shutil.copytree(kept[step], folder, copy_function=_link_or_copy)
    return linked


def share_weights(source: Path, folder: Path) -> None:
    """Put links to the weights of `source`, which nothing may edit, in place of a copy of them."""
    for copied in folder.glob("model*.safetensors*"):
        copied.unlink()
    for file in source.glob("model*.safetensors*"):  # with their index, if they are in shards
        _link_or_copy(str(file), str(folder / file.name))


def _link_or_copy(source: str, target: str) -> None:
    """Only weights are linked: an edit of a small file must not reach the run's own copy."""
    if source.endswith(".safetensors"):
        with suppress(OSError):  # another file system, or one without links
            os.link(source, target)
    if not Path(target).exists():
        shutil.copyfile(source, target)
