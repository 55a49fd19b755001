"""The `plan_LAYER` stages."""

from functools import cache
from pathlib import Path

from reflectory.storage import read_json, write_json, write_text
from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import dvc_hash

__all__ = ["write_plans"]


def write_plans(layer: str) -> None:
    """For each entry of the layer, write the hashes of the models and data that it names."""
    write_text(layout.PLANS / layer / ".keep", "")  # DVC warns of an empty folder
    hash_of = cache(lambda folder: dvc_hash(Path(folder)))
    for name, entry in read_json(layout.INPUTS / "wiring" / f"{layer}.json")["entries"].items():
        hashes = {folder: hash_of(folder) for folder in sorted(entry["folders"].values())}
        entry["files"] |= hashes
        write_json(layout.PLANS / layer / f"{name}.json", entry)
