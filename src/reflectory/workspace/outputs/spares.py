"""Spare copies of the outputs that a user might open in an editor.

An output is a hard link into DVC's cache, so saving over it, as root or with vim's `:w!`, changes
the cache too. DVC would then serve the edit as the stage's result, or train the model again.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from reflectory.storage import atomic_write
from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import cache_path, dvc_hash

READ_ONLY = 0o444


def is_editable(path: Path) -> bool:
    return path.suffix in (".json", ".jinja", ".txt", ".md")


def spare_of(file_hash: str) -> Path:
    return layout.local_state() / "spares" / file_hash


def save_spares(outputs: Iterable[Path]) -> None:
    """For models and data. Reports cost little to write again."""
    for output in filter(layout.is_output, outputs):
        for path in filter(is_editable, (output, *output.rglob("*"))):
            if not (spare := spare_of(dvc_hash(path))).exists():
                _copy(path, spare)


def mend_cache(edited: Path, original_hash: str) -> None:
    """Without a spare, the cache is left without the file, and DVC runs its stage again."""
    cached, spare = cache_path(original_hash), spare_of(original_hash)
    if cached.exists() and edited.exists() and cached.samefile(edited):
        cached.unlink()
    if spare.exists() and not cached.exists():
        _copy(spare, cached)


def _copy(source: Path, target: Path) -> None:
    with atomic_write(target) as scratch:
        shutil.copyfile(source, scratch)
    target.chmod(READ_ONLY)
