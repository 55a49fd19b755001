"""The image files that rows name, so that editing one makes the stage that reads it stale."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.storage import read_json, write_json
from reflectory.tasks.reading.paths import matching_files
from reflectory.workspace import layout
from reflectory.workspace.dependencies.file_hashes import file_hash, has_settled
from reflectory.workspace.dependencies.fingerprints import digest

_OF_READING = ("encoding", "sheet", "columns")


def image_hashes(sources: Iterable[dict[str, Any]]) -> dict[str, str]:
    """For each data file that names images, one hash of them all."""
    found: dict[str, str] = {}
    for source in sources:
        for file in matching_files(source["file"]) if source.get("file") else ():
            if hashed := _hash_of_images(file, source):
                found[file] = digest([found.get(file), hashed])
    return found


def _hash_of_images(file: str, source: dict[str, Any]) -> str | None:
    """A file's rows are read once, and an image once for each time that it changes."""
    key = digest([file, file_hash(file), [source.get(key) for key in _OF_READING]])
    kept = layout.local_state() / "hashes" / f"{key}.json"
    before = read_json(kept) if kept.exists() else {}
    names = before["names"] if before else _names_in(Path(file).expanduser(), source)
    hashes, settled = [], dict[str, str]()
    if names:
        from reflectory.tasks.reading.images import folders_for, located

        folders = folders_for(Path(file).expanduser(), source.get("image_folder"))
    for name in names:
        with suppress(OSError, ValueError):  # curation says what is missing
            if (path := located(name, folders)).is_file():
                stat = path.stat()
                stamp = f"{path} {stat.st_ino} {stat.st_size} {stat.st_ctime_ns}"
                if not (hashed := before.get("hashes", {}).get(stamp)):
                    with path.open("rb") as image:
                        hashed = hashlib.file_digest(image, "sha256").hexdigest()
                hashes.append((name, hashed))
                settled |= {stamp: hashed} if has_settled(stat) else {}
    if (now := {"names": names, "hashes": settled}) != before:
        with suppress(OSError):  # it only saves time
            write_json(kept, now)
    return digest(hashes) if hashes else None


def _names_in(path: Path, source: dict[str, Any]) -> list[str]:
    # Here, since most runs need not read a row.
    from reflectory.tasks.reading.fields import Columns, Finder
    from reflectory.tasks.reading.images import files_named_in
    from reflectory.tasks.reading.layouts import ROLES
    from reflectory.tasks.reading.rows import RowFile

    columns, sheet = Columns(**source.get("columns") or {}), source.get("sheet")
    rows = RowFile(path, columns.known(*ROLES), source.get("encoding"), sheet and str(sheet))
    with suppress(ReflectoryError):  # curation says what is wrong
        return files_named_in(rows, Finder(columns))
    return []
