"""A tool that looks passages up in a user's corpus."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import PositiveInt

from reflectory.errors import ReflectoryError
from reflectory.settings import Settings
from reflectory.tasks.bm25 import Index
from reflectory.tasks.reading.paths import matching_files
from reflectory.tasks.reading.rows import RowFile

_TEXT_FIELDS = ("text", "contents", "content", "passage")


class Search(Settings):
    """The `options` of the environment `search`."""

    corpus: str
    """A file of passages, or a pattern."""
    results: PositiveInt = 3
    """Passages for each query."""
    words: PositiveInt = 80
    """The most of each passage to show."""

    def tool(self) -> Callable[[str], str]:
        passages, index = _indexed(self.corpus)

        def search(query: str) -> str:
            """Finds the passages that best match some keywords."""
            found = (
                passages[n].split()[: self.words] for n in index.best(str(query), self.results)
            )
            return "\n".join(map(" ".join, found)) or "Nothing was found."

        return search


@cache
def _indexed(pattern: str) -> tuple[list[str], Index]:
    files = [Path(path).expanduser() for path in matching_files(pattern)]
    if not (passages := [text for file in files for text in _passages(file) if text.strip()]):
        raise ReflectoryError(f"The corpus '{pattern}' {'is empty' if files else 'is missing'}.")
    return passages, Index(passages)


def _passages(file: Path) -> Iterator[str]:
    if file.suffix in (".txt", ".md"):
        yield from file.read_text(encoding="utf-8-sig", errors="replace").split("\n\n")
        return
    by_title = None
    with suppress(ValueError):
        by_title = json.loads(file.read_bytes()) if file.suffix == ".json" else None
    if isinstance(by_title, dict) and all(map(_as_text, by_title.values())):
        yield from (f"{title}: {_as_text(text)}" for title, text in by_title.items())
        return
    for place, row in RowFile(file, frozenset({"title", *_TEXT_FIELDS}), None):
        fields = {str(key).casefold(): value for key, value in row.items()}
        if not (names := [name for name in _TEXT_FIELDS if name in fields]):
            raise ReflectoryError(
                f"{place}: a passage needs a field `text`, and may have a `title`."
            )
        yield ": ".join(filter(None, map(_as_text, (fields.get("title"), fields[names[0]]))))


def _as_text(value: object) -> str:
    """Text, or a list of sentences. Anything else is empty."""
    parts = value if isinstance(value, list) else [value]
    return " ".join(part.strip() for part in parts if isinstance(part, str))
