"""Graders and environments that a call names as `FILE.py:NAME`.

They run in worker processes, which outlast the call. In a notebook, the file may be edited before
the next one.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from reflectory.runs.hashing import file_hash, value_hash
from reflectory.runs.module_files import files_used_by
from reflectory.tasks.environments import hosting
from reflectory.tasks.worker import stop_workers

# Each `FILE.py:NAME` -> the hash of the file that a worker may have loaded.
_LOADED: dict[str, str] = {}


def hashes_of_files(settings: Iterable[object]) -> dict[str, str]:
    """By `FILE.py:NAME`, for each that these settings name, whether as maps or as JSON."""
    texts = (json.dumps(one, default=str, ensure_ascii=False, skipkeys=True) for one in settings)
    targets = {found for text in texts for found in re.findall(r'"([^"]+\.py:\w+)', text)}
    files = {target: Path(target.rpartition(":")[0]).expanduser() for target in sorted(targets)}
    return {
        target: value_hash(sorted(map(file_hash, files_used_by(file))))
        for target, file in files.items()
        if file.is_file()
    }


def reload_if_edited(settings: Iterable[object]) -> None:
    for target, found in hashes_of_files(settings).items():
        if _LOADED.get(target) != found:
            stop_workers(target, f"{hosting.__name__}:serve")
            _LOADED[target] = found
