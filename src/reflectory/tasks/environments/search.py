"""A tool that looks passages up in a user's corpus."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from pydantic import PositiveInt, model_validator

from reflectory.errors import ReflectoryError
from reflectory.settings import Settings, require_one_of
from reflectory.tasks.bm25 import Index
from reflectory.tasks.reading.hub import dataset_files
from reflectory.tasks.reading.paths import matching_files
from reflectory.tasks.reading.rows import RowFile

_TEXT_FIELDS = ("text", "contents", "content", "passage")


class Search(Settings):
    """The `options` of the environment `search`."""

    corpus: str | None = None
    """The file that holds the passages, or a glob pattern for several files."""
    hub: str | None = None
    """A data set of passages on the Hugging Face Hub, to use in place of `corpus`."""
    subset: str | None = None
    """The subset (configuration) of the `hub` data set, if it has several."""
    split: str = "train"
    """The split of the `hub` data set that holds the passages."""
    revision: str | None = None
    """The commit of the `hub` data set to read. Without one, the latest is read, and a change on
    the Hub makes the results stale."""
    results: PositiveInt = 3
    """The number of passages that one search returns."""
    max_words: PositiveInt = 80
    """The number of words after which each returned passage is cut off."""

    @model_validator(mode="after")
    def _has_one_corpus(self) -> Self:
        require_one_of(self, "corpus", "hub")
        return self

    def files(self) -> list[Path]:
        if self.hub:
            return dataset_files(self.hub, self.subset, self.split, self.revision)
        return [Path(path).expanduser() for path in matching_files(str(self.corpus))]

    def tool(self) -> Callable[[str], str]:
        passages, index = _indexed(self)

        def search(query: str) -> str:
            """Finds the passages that best match some keywords."""
            found = (
                passages[n].split()[: self.max_words] for n in index.best(str(query), self.results)
            )
            return "\n".join(map(" ".join, found)) or "Nothing was found."

        return search


@cache
def _indexed(search: Search) -> tuple[list[str], Index]:
    files, name = search.files(), search.hub or search.corpus
    if not (passages := [text for file in files for text in _passages(file) if text.strip()]):
        raise ReflectoryError(f"The corpus '{name}' {'is empty' if files else 'is missing'}.")
    return passages, Index(passages)


def _passages(file: Path) -> Iterator[str]:
    if file.suffix in (".txt", ".md"):
        yield from RowFile(file, ()).text().split("\n\n")
        return
    by_title = None
    with suppress(ValueError):
        by_title = json.loads(RowFile(file, ()).text()) if file.suffix == ".json" else None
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
