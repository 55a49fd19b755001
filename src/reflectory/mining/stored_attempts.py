"""The attempts that one row of an imported file holds, and what it says about each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.tasks.reading.chats import as_chat_of_reply, without_stop_token
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.fields import Finder, Row, inside, plain_key
from reflectory.tasks.reading.references import as_reference_json
from reflectory.tasks.reading.values import Unusable, as_text, as_thumb, unpacked

_ENDED = {"stop": True, "end_turn": True, "eos": True, "length": False, "max_tokens": False}


@dataclass(frozen=True)
class ImportedAttempt:
    response: str
    flag: bool | None  # the file's own verdict
    finished: bool


def attempts_in(finder: Finder, row: Row, entry: Entry) -> list[ImportedAttempt]:
    """In lists side by side, in single fields, in an object each, or as a chat's reply."""
    try:
        found = list(_in_fields(finder, row))
        if not found and not finder.columns.response:
            for value in map(unpacked, row.values()):
                for inner in value if isinstance(value, list) else [value]:
                    if isinstance(inner, dict) and finder.fields(inner, "correct"):
                        found += _in_fields(finder, inner, "solution", "text")
            # Under `solution` is a worked reference, unless the row says how it did.
            is_chat = not finder.fields(row, "solution")
            reply = entry.rejected or entry.solution
            is_judged = entry.verdict is not None or finder.fields(row, "correct")
            if not found and reply and (is_chat or is_judged):
                found += _beside(finder, row, [reply])
        if len(found) == 1 and entry.verdict is not None:
            return [replace(found[0], flag=entry.verdict)]
        return found
    except Unusable as reason:
        entry.fault = str(reason)
        return []
    except (TypeError, UnicodeError) as error:
        raise ReflectoryError(f"{entry.place}: {error}.") from None


def _in_fields(finder: Finder, row: Row, *more_names: str) -> Iterator[ImportedAttempt]:
    fields = finder.fields(row, "response") or [("", inside(row, *more_names))]
    # The usual names are alternatives. Those that the user lists are all read.
    for key, value in fields if finder.columns.response else fields[:1]:
        given, is_plural = unpacked(value), plain_key(key).endswith("s")
        items = given if isinstance(given, list) else [] if given is None else [given]
        if not is_plural and (chat := as_chat_of_reply(value)):
            items = [chat.reply] if chat.reply else []
        elif not is_plural and _is_one_reply_in_json(finder, row, value):
            items = [value]
        if any(isinstance(item, dict) for item in items):
            nested = Finder(type(finder.columns)())
            objects = [item for item in items if isinstance(item, dict)]
            found = [a for item in objects for a in _in_fields(nested, item, "solution", "text")]
            # Objects that hold no attempt are what the model wrote.
            written = objects if is_plural else [value]
            yield from found or _beside(finder, row, [*map(as_reference_json, written)])
        elif items:
            yield from _beside(finder, row, items)


def _is_one_reply_in_json(finder: Finder, row: Row, value: Any) -> bool:
    """A table's cell may instead spell out a list of attempts, or an attempt with its verdict."""
    if not isinstance(value, str) or value.startswith("['"):
        return False
    if isinstance(given := unpacked(value), dict):
        return not finder.fields(given, "correct")
    has_flags = any(isinstance(_listed(flags), list) for _, flags in finder.fields(row, "correct"))
    return not (has_flags or finder.columns.response)


def _beside(finder: Finder, row: Row, responses: list[Any]) -> Iterator[ImportedAttempt]:
    """Each response, with what the row's other fields say about it."""

    def aligned(role: str) -> list[tuple[Any, ...]]:
        """For each response, the values of all fields of this role."""
        columns = [[None] * len(responses)]
        for key, value in finder.fields(row, role):
            values = value if isinstance(value := _listed(value), list) else [value]
            if len(values) == len(responses):
                columns.append(values)
            elif not columns[1:] and (isinstance(value, list) or plain_key(key).startswith("is")):
                raise TypeError(f"'{key}' has {len(values)} values for {len(responses)} responses")
        return list(zip(*(columns[1:] or columns), strict=True))

    columns = (aligned(role) for role in ("thinking", "correct", "finished"))
    for response, (thinking, *_), flags, endings in zip(responses, *columns, strict=True):
        text = without_stop_token(as_text("" if response is None else response, "response"))
        if thinking and "</think>" not in text:
            text = f"<think>\n{as_text(thinking, 'thinking')}\n</think>\n\n{text}"
        # Where a file has two verifiers, as OpenR1 does, either one can vouch for an attempt.
        flag = any(verdict is True for verdict in flags) or _flag(flags[0])
        yield ImportedAttempt(text, flag, False not in map(_flag, endings) and not is_open(text))


def is_open(text: str) -> bool:
    """Whether the reply ends before its answer."""
    return text.rfind("<think>") > text.rfind("</think>") or text.endswith("</think>\n\n")


def _listed(value: Any) -> Any:
    """A table's cell may hold a list of flags, as in [True, False]."""
    value = unpacked(value)
    if (
        isinstance(value, str)
        and value.startswith("[")
        and value.endswith("]")
        and len(value) < 9999
    ):
        return value[1:-1].replace(",", " ").split()
    return value


def _flag(value: Any) -> bool | None:
    """A reward model's score is no verdict."""
    text = str(value).strip().casefold()
    return _ENDED.get(text, as_thumb(text))
