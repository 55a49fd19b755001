"""The fields that a layout has no use for. None that may bear on the answer goes unmentioned."""

import re
from functools import lru_cache
from typing import Any

from reflectory.tasks.reading.fields import USUAL, Field, Finder, Notes, Row, plain_key, words_of
from reflectory.tasks.reading.media import holds_media
from reflectory.tasks.reading.questions import Question, holds, part_named
from reflectory.tasks.reading.values import Unusable, is_blank, unpacked

# A field with one of these roles is no part of the question, whether or not it is read.
_ABOUT_THE_ANSWER = USUAL.keys() - {"question", "transcript", "context", "choices", "tools"}
_VAGUE_NAMES = {"a", "content", "reference", "feedback"}
# The last word of a name says what the field is, as in `question_id` or `data_source`.
_LAST_WORDS = frozenset(
    """
    id ids idx index uid uuid guid qid pid key hash no nr row
    source sources src url link origin dataset subset split file filename path name
    level difficulty grade type kind category categories subcategory subject topic topics domain
    intent subdomain subfield tag tags ability skill skills language lang locale
    year date timestamp at created updated version author annotator writer license licence
    model generator seed tokens len count accuracy marks
    score scores rating votes status meta metadata info chosen rejected
    """.split()  # noqa: SIM905
)
_FIRST_WORDS = frozenset({"is", "has", "rejected", "meta"})
# These name what a problem is about as often as they name facts about the row.
_TWO_SIDED_WORDS = frozenset({"key", "name", "language", "year", "date"})


@lru_cache(maxsize=4096)
def is_metadata(key: str) -> bool:
    """Whether the name shows that the field is about the problem, and no part of it."""
    words = [word for word in words_of(key) if not word.isdecimal()]
    if not words or words == ["unnamed"]:
        return words_of(key) in ((), ("unnamed", "0"))  # as are `#` and the index that pandas adds
    return words[-1] in _LAST_WORDS or (words[0] in _FIRST_WORDS and len(words) > 1)


def _may_be_needed(key: str, value: Any, question: Question) -> bool:
    """As are a `source` that holds a passage, a `target_language`, and the `key` of a cipher."""
    words = words_of(key)
    if not words or "rejected" in words or not isinstance(value, str | int):
        return False
    is_passage = str(value).count(" ") > 15 and unpacked(value) is value
    pointer = "" if words[-1] in _TWO_SIDED_WORDS else "(?:given|following|provided|specified) "
    is_mentioned = re.search(rf"\b{pointer}{re.escape(words[-1])}\b", question.stem)
    return is_passage or words[0] == "target" or bool(is_mentioned)


class OtherFields:
    def __init__(self, finder: Finder, notes: Notes) -> None:
        self.finder, self.notes = finder, notes
        self._unread: dict[str, None] = {}
        self._without_role = lru_cache(maxsize=256)(self._keys_without_role)

    def of(self, row: Row, taken: set[str]) -> list[Field]:
        keys = self._without_role(tuple(row))
        return [(key, row[key]) for key in keys if key not in taken and not is_blank(row[key])]

    def _keys_without_role(self, keys: tuple[str, ...]) -> list[str]:
        plan = self.finder.plan(keys)
        with_role = {key for role in _ABOUT_THE_ANSWER for key, inner in plan[role] if not inner}
        return [key for key in keys if key not in with_role or plain_key(key) in _VAGUE_NAMES]

    def require_no_media(self, others: list[Field]) -> None:
        for key in (key for key, value in others if holds_media(key, value)):
            self.notes[f"media in {key}"] = (
                f"rows that fill in '{key}' are dropped, since it holds no image that can be "
                f"shown. If they can be answered without it, set `columns: {{ignore: {key}}}`"
            )
            raise Unusable("not_text")

    def name_unread(self, others: list[Field], question: Question, solution: str | None) -> None:
        ignored = self.finder.columns.ignore
        for key, value in others:
            fields = [(key, value)]
            if is_metadata(key) and not _may_be_needed(key, value, question):
                inner = nested.items() if isinstance(nested := unpacked(value), dict) else ()
                fields = [(f"{key}.{name}", held) for name, held in inner if part_named(str(name))]
            for name, held in fields:
                is_new = name not in (*self._unread, *ignored) and key not in question.keys
                if is_new and held != solution and self._adds_to(question, held):
                    self._unread[name] = None
                    names = ", ".join(f"'{unread}'" for unread in list(self._unread)[:50])
                    self.notes["unread"] = (
                        f"these fields are not read: {names}. If answers depend on one, name it in "
                        "`columns: {context: NAME}`; if not, in `columns: {ignore: NAME}`"
                    )

    def _adds_to(self, question: Question, value: Any) -> bool:
        if isinstance(value, bool) or is_blank(value) or value in ("[]", "{}"):
            return False
        if isinstance(value, dict):
            return not self.finder.fields(value, "correct")  # or it is a stored attempt
        return not (isinstance(value, str) and holds(str(question), value))
