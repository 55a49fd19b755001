"""Files that the user saved or edited among a stage's outputs.

DVC takes such a file for damage, and empties the folder. So each is hidden from DVC, which lets it
stay, and is linked under kept/, where it survives when its stage really runs again.
"""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from reflectory.progress import note
from reflectory.storage import write_text
from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import (
    cached_files,
    declared_outputs,
    dvc_hash,
    forget_ignore_rules,
    restore_missing_outputs,
)
from reflectory.workspace.outputs.spares import mend_cache
from reflectory.workspace.tracking.records import Record, record_path

BEFORE_UPDATE = layout.KEPT / "before-update"
IGNORED = Path(".dvcignore")
OPENING = "# Your files among the stages' outputs. Reflectory rewrites this list.\n"
CLOSING = "# End of your files.\n"

# Stages read files by these names. Left in place and hidden, one would change results unnoticed.
_READ_BY_STAGES = (
    *("*.parquet", "*.jinja", "model.safetensors*", "pytorch_model*", "tokenizer*"),
    *("config.json", "*_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("decoding.json", "heuristics.json", "training.json", layout.NAMED_PAIR),
)
# With those, what a stage that never finished may have left behind.
_WRITTEN_BY_STAGES = (
    *_READ_BY_STAGES,
    *("model-*-of-*.safetensors", "adapter_model.safetensors", "counts.json", "origin.json"),
    "*.partial",
)


@dataclass(frozen=True)
class Addition:
    path: Path
    can_stay: bool
    original_hash: str | None = None  # of the stage's file, if this is an edit of one

    def protect(self) -> tuple[Path, bool]:
        """Its place under kept/, and whether it is new there."""
        kept = _keep(self.path)
        if self.original_hash:
            mend_cache(self.path, self.original_hash)
        return kept


def protect_additions(definitions: dict[str, Any]) -> None:
    added = [
        addition
        for stage, definition in definitions.items()
        if record_path(stage).as_posix() in (outputs := declared_outputs(definition))
        for output in map(Path, outputs)
        for addition in additions_to(output, stage)
    ]
    for addition in added:
        kept, is_new = addition.protect()
        if not addition.can_stay:
            addition.path.unlink()
            note(f"Moved your {addition.path} to {kept}: only its stage may write that file.")
        elif is_new:
            note(
                f"Your {addition.path} stays where it is until its stage runs again, which "
                f"empties the folder. It is also kept as {kept}."
            )
    _hide_from_dvc([addition.path for addition in added if addition.can_stay])


def additions_to(output: Path, stage: str) -> Iterator[Addition]:
    if output == record_path(stage) or output.is_symlink() or not output.exists():
        return
    written = _hash_as_written(output, record_path(stage))
    if not output.is_dir():
        if written and dvc_hash(output) != written:
            yield Addition(output, False, written)
        return
    listed = cached_files(written) if written else None
    for path in _files_in(output):
        name = path.relative_to(output)
        if listed is None:
            if not _matches(name, _WRITTEN_BY_STAGES) and written != dvc_hash(output):
                yield Addition(path, False)
        elif name not in listed:
            yield Addition(path, not _matches(name, _READ_BY_STAGES) and str(name).isprintable())
        elif dvc_hash(path) != listed[name]:
            yield Addition(path, False, listed[name])


def _hash_as_written(output: Path, record: Path) -> str | None:
    """The record has it even after git has brought another dvc.lock. `dvc commit` overrules it."""
    if not record.exists():
        return None
    recorded = Record.load(record).outputs.get(output.as_posix())
    lock = layout.LOCK.read_text(encoding="utf-8") if layout.LOCK.exists() else ""
    if recorded and recorded not in lock and (found := dvc_hash(output)) in lock:
        return found
    return recorded


def _keep(path: Path) -> tuple[Path, bool]:
    """Nothing under kept/ is ever replaced."""
    for kept in layout.numbered(layout.KEPT / path):
        if not os.path.lexists(kept):
            break
        if _is_same(path, kept):
            return kept, False
    write_text(layout.KEPT / ".gitignore", "*\n")
    _link(path, kept)
    return kept, True


def keep_results(workspace: Path) -> Path | None:
    """Link all of the workspace's results into a new folder under kept/, if it has any.

    Once the stages have run again, DVC's cache would keep these only until the next clean-up,
    unless a commit names them.
    """
    if (workspace / layout.LOCK).exists():
        restore_missing_outputs(workspace)
    found = [file for output in layout.OUTPUTS for file in _files_in(workspace / output)]
    if all(file.name == ".keep" for file in found):
        return None
    kept = next(p for p in layout.numbered(workspace / BEFORE_UPDATE) if not p.exists())
    write_text(workspace / layout.KEPT / ".gitignore", "*\n")
    for file in found:
        _link(file, kept / file.relative_to(workspace))
    for name in (layout.PARAMS, layout.LOCK):  # these are rewritten in place, so no link will do
        if (workspace / name).exists():
            shutil.copyfile(workspace / name, kept / name)
    return kept


def _link(path: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        link.symlink_to(path.resolve())
        return
    try:
        link.hardlink_to(path)
    except OSError:  # as on another file system
        shutil.copy2(path, link)


def _is_same(path: Path, kept: Path) -> bool:
    if path.is_symlink() or kept.is_symlink():
        return path.resolve() == kept.resolve()
    return path.samefile(kept) or filecmp.cmp(path, kept, shallow=False)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or path.is_file())


def _matches(name: Path, patterns: tuple[str, ...]) -> bool:
    """No stage looks into a folder that the user made."""
    top = name.parts[0]
    if re.fullmatch(r"\w+-\d+", top) and len(name.parts) > 1:  # a repeat, or a teacher's seed
        return _matches(name.relative_to(top), patterns)
    return any(fnmatch(top, pattern) for pattern in patterns) and len(name.parts) == 1


def _hide_from_dvc(paths: list[Path]) -> None:
    """DVC reads the list again as soon as `inputs` has ended."""
    before = IGNORED.read_text(encoding="utf-8") if IGNORED.exists() else ""
    rest = re.sub(f"{re.escape(OPENING)}.*?{re.escape(CLOSING)}", "", before, flags=re.S)
    # DVC strips a line, so a space at its end is written as any character.
    literal = (re.sub(r" $", "?", re.sub(r"([\\*?\[])", r"\\\1", str(path))) for path in paths)
    listed = "".join([OPENING, *(f"/{pattern}\n" for pattern in literal), CLOSING])
    after = rest.removesuffix("\n") + "\n" + listed if paths else rest
    if after != before:
        write_text(IGNORED, after)
        forget_ignore_rules()
