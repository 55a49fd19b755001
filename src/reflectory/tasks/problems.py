"""A problem, and a model's graded attempt at one."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

# Signs, decimal points and factorials tell problems apart; spacing and other punctuation do not.
_INSIGNIFICANT = re.compile(r"""[\s,;:?"“”]|\.(?!\d)|(?<=[a-z]{2})!|['’](?=[a-z])""")


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str | None = None
    solution: str | None = None
    domain: str = ""

    @cached_property
    def id(self) -> str:
        """Equal for questions that differ only in case, spacing or punctuation."""
        text = unicodedata.normalize("NFC", self.question).casefold()
        text = re.sub(r"(?<=\d)(?:\s+|,\s+|\s*[;:]\s*)(?=\d)", "|", text)  # "1, 2" is not "12"
        return hashlib.sha256(_INSIGNIFICANT.sub("", text).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Attempt:
    problem_id: str
    question: str
    answer: str | None
    response: str
    correct: bool | None
    truncated: bool
    tokens: int


def summarise(attempts: Sequence[Attempt]) -> dict[str, float]:
    columns: dict[str, Sequence[int]] = {
        "accuracy": [attempt.correct for attempt in attempts if attempt.correct is not None],
        "truncated": [attempt.truncated for attempt in attempts],
        "length": [attempt.tokens for attempt in attempts],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
