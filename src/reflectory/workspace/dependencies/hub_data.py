"""The Hub data sets that valid params name. It reads plain maps, so `inputs` needs no torch."""

import re
from functools import cache
from typing import Any

from reflectory.tasks.reading.hub import dataset_commit
from reflectory.workspace.dependencies.user_files import Entry, environment_parts, sources_by_block


def dataset_commits(params: dict[str, Any]) -> dict[str, dict[str, str]]:
    """By block, what the name of each data set that is not pinned to a commit means now."""
    readers = {
        block: [*_corpora(sources), *(sources if block == "data" else ())]
        for block, sources in sources_by_block(params).items()
    }
    for layer in ("traces", "audits"):
        readers |= {f"{layer}/{name}": [entry] for name, entry in params[layer].items()}
    commit_of, found = cache(dataset_commit), dict[str, dict[str, str]]()
    for block, entries in readers.items():
        for name, revision in ((e["hub"], e.get("revision")) for e in entries if e.get("hub")):
            if not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
                label = f"{name}@{revision or 'main'}"
                found.setdefault(block, {})[label] = commit_of(name, revision)
    return found


def _corpora(sources: list[Entry]) -> list[Entry]:
    parts = (part for source in sources for part in environment_parts(source))
    return [part for part in parts if part.get("name") == "search"]
