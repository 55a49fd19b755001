"""Rows in memory. They read like a file's, except that a `prompt` is all that the model is shown.

That is what `prompt` means in TRL, where the other columns are for the reward function. A file's
reader would add some of them to the question.
"""

import datetime
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from reflectory.errors import ReflectoryError
from reflectory.images import store
from reflectory.progress import note
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.feedback import REJECTED
from reflectory.tasks.reading.fields import Columns, Finder, Row, inside, plain_key
from reflectory.tasks.reading.images import as_unusable, holds_images
from reflectory.tasks.reading.other_fields import is_metadata
from reflectory.tasks.reading.questions import part_named
from reflectory.tasks.reading.rows import RowFile
from reflectory.tasks.reading.values import as_thumb, is_blank

# What is read of a row that has a `prompt`, besides the fields that `columns` names.
_ROLES = ("answer", "aliases", "solution", "reply", "tools")


class Rows(RowFile):
    def __init__(self, name: str, rows: Sequence[Any], columns: Columns) -> None:
        super().__init__(Path(name), known=())
        self.rows, self.finder = rows, Finder(columns)
        self.whole: dict[str, str] = {}  # each row as JSON, by its place

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        unshown: dict[str, None] = {}
        for index, given in enumerate(self.rows):
            place = f"{self.name}[{index}]"
            self.whole[place] = _as_json(given, place)
            row = json.loads(self.whole[place])
            if not self.finder.columns.question and not is_blank(row.get("prompt")):
                read = self._keys_to_read(row)
                unshown.update({k: None for k in row if k not in read and not is_metadata(k)})
                # The others are only blanked, so that `columns` can still count positions.
                row = {key: value if key in read else None for key, value in row.items()}
            yield place, row
        if names := [f"'{key}'" for key in unshown]:
            note(
                f"{self.name}: the model is shown `prompt`, and not {', '.join(names):.300}. To "
                'show it one, use `load_problems(rows, columns={"context": NAME})`.'
            )

    def _keys_to_read(self, row: Row) -> set[str]:
        def keys(*roles: str) -> set[str]:
            return {key for role in roles for key, _ in self.finder.fields(row, role)}

        options = {key for key in keys("choices") if isinstance(row[key], list)}
        chats = {key for key in keys("question") if inside(inside(row[key], "0"), "role", "from")}
        named = keys(*(role for role, paths in self.finder.columns if paths))
        chats |= {key for key in row if part_named(key) == "system"}
        chats |= {k for k in row if part_named(k) == "history" and isinstance(row[k], list)}
        labels = {
            key
            for key, value in self.finder.fields(row, "verdict")
            if plain_key(key) != "feedback" or as_thumb(value) is not None  # it may be a text
        }
        empty = {key for key, value in self.finder.all_fields(row, "answer") if value in ([], {})}
        rejected = {key for key in row if plain_key(key) in map(plain_key, REJECTED)}
        named |= {key for key, value in row.items() if holds_images(key, value)}
        # A chat may hold a solution.
        return {"prompt", *keys(*_ROLES), *empty, *labels, *rejected, *options, *chats, *named}


def _as_json(row: object, place: str) -> str:
    if isinstance(row, Problem):
        raise ReflectoryError(f"{place} is a Problem. Give only Problems, or only rows.")
    if not isinstance(row, Mapping | str):
        raise ReflectoryError(f"{place} must be a dict or a prompt, not {row!r:.60}.")
    try:
        return json.dumps({"prompt": row} if isinstance(row, str) else dict(row), default=_plain)
    except (TypeError, ValueError) as error:
        raise ReflectoryError(f"{place} cannot be read: {error}.") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, bytes) or store.is_pillows(value):
        try:
            return store.add(value)
        except store.BadImage as error:
            return as_unusable(error)
    if isinstance(value, Decimal | UUID | os.PathLike | datetime.date | datetime.time):
        return str(value)
    raise TypeError(
        f"it holds a {type(value).__name__}, and not only text, numbers, images, lists and dicts"
    )
