"""Reading an answer in words or as a formula, where any text could be the value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from reflectory.tasks.grading import languages
from reflectory.tasks.grading.statements import Form, Statement

NOTATION = re.compile(r"[\d\\$^=+√π]")
_BARE = re.compile(
    r"(?:It is )?(?!(?i:sure|ok|okay|done|thanks|good|well|yes|hmm+|solution|explanation)\b)"
    r"[A-Za-z]\w+\.?|\$[^$=]+\$"
)
_REASON = re.compile(
    rf",? (?:{languages.BECAUSE}|which\b|as\b(?! well))"
    r"|, (?:not|by|although|where|using|located|known)\b"
)
_UNDECIDED = re.compile(rf"{languages.NOT}|{languages.DOUBT}|{languages.WRONG}|\b(?:or|oder|ou)\b")
_CALLED_RIGHT = re.compile(
    r"(?:(?:so|thus|therefore),? )?(.+) is (?:the )?(?:correct|right|best)\b", re.IGNORECASE
)
_LINK = re.compile(r"(?:\b(?:is|are|was|were|equals|be|get|choose|pick|select)|\b[Ii]t's)\b:? ")
_LABEL_HEADING = re.compile(r"^\**(?:label|class|category|intent|team)\**:\** ", re.IGNORECASE)
_SECOND_CLAIM = re.compile(
    rf"{_LINK.pattern}.{{1,200}}(?:\b(?:and|while|whereas)|;) .{{0,99}}{_LINK.pattern}"
)
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$(?!\d)|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_QUALIFIED = re.compile(
    rf"(?:{languages.BEYOND}|{languages.PART_OF}|{languages.AT_LEAST}|{languages.AT_MOST}"
    rf"|[-+*/\d]|\b(?:times|plus|minus|negative)|\d (?:{languages.AND}|to)) ?$"
)
_GOES_ON = re.compile(
    rf",? ?(?:{languages.CHANGES_VALUE}|(?:{languages.AND}|to|times|[-+*/])? ?\d)"
)


@dataclass(frozen=True)
class TextReader:
    """Its value is the whole statement, which `readings` then trims."""

    seeks_formula: bool

    def read(self, statement: Statement) -> str:
        is_remark = statement.form is Form.PLAIN and not NOTATION.search(statement.text)
        return "" if self.seeks_formula and is_remark else statement.text

    def is_bare(self, text: str) -> bool:
        return bool(_BARE.fullmatch(text))


def readings(text: str, question: str = "") -> Iterator[str]:
    """One claim, from all of its sentence down to its value. A hedge is never trimmed."""
    yield text
    if re.search(languages.DOUBT, text):
        return
    yield (claim := _REASON.split(_LABEL_HEADING.sub("", text))[0])
    if _UNDECIDED.search(claim) or _SECOND_CLAIM.search(claim):
        return
    subject = _CALLED_RIGHT.match(claim)
    sides = _LINK.split(claim)
    yield subject[1] if subject else sides[-1]
    if len(sides) == 2 and _repeats(sides[1], question):
        yield sides[0].strip()  # as in "Canberra is the capital of Australia"
    if len(formulas := list(_FORMULA.finditer(claim))) == 1:
        [formula] = formulas
        before, after = claim[: formula.start()].rstrip("*"), claim[formula.end() :]
        if not _QUALIFIED.search(before) and not _GOES_ON.match(after):
            yield formula[formula.lastindex or 0]


def _repeats(text: str, question: str) -> bool:
    said, asked = (re.findall(r"\w+", one.casefold()) for one in (text, question))
    return len(said) > 1 and {*said} <= {*asked}
