"""Rows in memory. They read like a file's, except that a `prompt` is all that the model is shown.

That is what `prompt` means in TRL, where the other columns are for the reward function. A file's
reader would add some of them to the question, and would fold or drop a system prompt.
"""

import datetime
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.fields import Columns, Finder, Row, inside
from reflectory.tasks.reading.other_fields import is_metadata
from reflectory.tasks.reading.rows import RowFile
from reflectory.tasks.reading.values import unpacked

# What is read of a row that has a `prompt`, besides the fields that `columns` names.
_ROLES = ("answer", "aliases", "solution", "reply", "verdict")


class Rows(RowFile):
    def __init__(
        self, name: str, rows: Sequence[Any], columns: Columns, needs_answer: bool
    ) -> None:
        super().__init__(Path(name), known=())
        self.rows, self.finder, self.needs_answer = rows, Finder(columns), needs_answer
        # By each row's place, as JSON: the whole row, and the messages before its question.
        self.whole: dict[str, str] = {}
        self.earlier: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        unshown: dict[str, None] = {}
        for index, given in enumerate(self.rows):
            place = f"{self.name}[{index}]"
            self.whole[place] = _as_json(given, place)
            row = json.loads(self.whole[place])
            if not self.finder.columns.question and (posed := _posed_by(row.get("prompt"))):
                self.earlier[place], read = posed.earlier, self._keys_to_read(row)
                unshown.update({k: None for k in row if k not in read and not is_metadata(k)})
                # The others are only blanked, so that `columns` can still count positions.
                row = {key: value if key in read else None for key, value in row.items()}
                row["prompt"] = posed.question
            if not self.needs_answer:  # then it does not matter what a list of answers means
                answers = self.finder.fields(row, "answer")
                row |= {key: None for key, value in answers if isinstance(unpacked(value), list)}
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
        return {"prompt", *keys(*_ROLES), *options, *chats, *named}  # a chat may hold a solution


def _posed_by(prompt: object) -> Problem | None:
    """None for a prompt in any other form than text or plain messages."""
    if isinstance(prompt, str) and prompt.strip():
        return Problem(prompt)
    with suppress(ReflectoryError):
        return Problem.from_messages(prompt) if isinstance(prompt, list) else None
    return None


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
    if isinstance(value, Decimal | UUID | os.PathLike | datetime.date | datetime.time):
        return str(value)
    raise TypeError(
        f"it holds a {type(value).__name__}, and not only text, numbers, lists and dicts"
    )
