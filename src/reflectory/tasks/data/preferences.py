"""Sources whose rows hold pairs or thumbs. Their replies are ranked, where others are generated."""

from collections.abc import Sequence
from functools import lru_cache

from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.feedback import is_pair, pair_in
from reflectory.tasks.reading.fields import Finder, Row
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.reading.values import Unusable


def entries_with_feedback(source: DataFiles, for_test: bool, may_rank: bool) -> list[Entry]:
    """As `source.entries`, each with the good and the bad reply that its row holds."""
    entries, finder, reasons = list[Entry](), Finder(source.columns), dict[str, str]()
    for file in source.files("test" if for_test else "train"):
        read = []
        for entry, row in source.read(file):
            try:
                _add_feedback(entry, row, finder)
            except Unusable as reason:
                reasons[entry.place] = str(reason)
            read.append(entry)
        entries += source.settled(file, read)
    if may_rank and _are_preferences([entry for entry in entries if not entry.fault]):
        for entry in entries:
            entry.is_ranked = bool(entry.feedback)
            if not entry.is_ranked:
                entry.answer = None  # or this row alone would be tested by generating
                if for_test and not entry.fault:
                    entry.fault = reasons.get(entry.place, "no_label")
    return entries


def _add_feedback(entry: Entry, row: Row, finder: Finder) -> None:
    if entry.fault:
        return
    reply = entry.solution or entry.rejected
    if _has_columns_of_a_pair(tuple(row)) and is_pair(row):
        entry.feedback = (pair_in(row),)
    elif entry.verdict is not None and reply and not finder.fields(row, "solution"):
        entry.feedback = ((reply, None) if entry.verdict else (None, reply),)


@lru_cache(maxsize=256)
def _has_columns_of_a_pair(keys: tuple[str, ...]) -> bool:
    return is_pair(dict.fromkeys(keys, "a reply"))


def _are_preferences(entries: Sequence[Entry]) -> bool:
    """Most have feedback and no answer of their own, and there are replies of both kinds."""
    rated = [e for e in entries if e.feedback and (e.is_answer_inferred or not e.answer)]
    given = [replies for entry in rated for replies in entry.feedback]
    has_both = any(good for good, _ in given) and any(bad for _, bad in given)
    return has_both and 2 * len(rated) > len(entries)
