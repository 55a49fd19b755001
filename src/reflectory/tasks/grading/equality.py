"""Whether two answers say the same. Only single expressions are left to algebra."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

from reflectory.tasks.grading.notation import split_outside_brackets, tidied, unbracketed
from reflectory.tasks.grading.units import Quantity
from reflectory.tasks.grading.words import as_digits, as_time, normalised
from reflectory.tasks.numbers import (
    MAX_ANSWER_CHARACTERS,
    parse_number,
    rounding_of,
    with_plain_numbers,
)

# A decimal with this many places stands for a value that it rounds, as 0.333333 does for 1/3.
ROUNDED_REPLY, ROUNDED_REFERENCE = 6, 8

_COMMA = r"(?:[,;] ?)?(?:\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b)|[,;]"
_NAME = re.compile(r"(\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?:\([\w, ]+\))?|\([a-z, ]+\)) ?(?:=|\\in\b) ?")
_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|ne|lt|gt)(?![a-z])")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}(.*)\\end\{[pb]?matrix\}")
_WORDS = re.compile(
    r"[^\\^_=+*/()]*[^\W\d_]{3}[^\\^=+*/]*|(?i:no|on)|[A-Z]{2}"
    r"|[\u0900-\u0eff][^\d\\^=+*/]*"  # the vowel signs of Indic scripts and Thai are no letters
)
_CODE = re.compile(r"[A-Za-z\d]*[A-Z][a-z]?\d[A-Za-z\d]*")  # such as B12, N2O and Fe2O3
_DATE_OR_ROW = re.compile(r"\d+(?:[- ]\d+)+|\d+(?:[./]\d+){2,}")


def is_a_number(answer: str) -> bool:
    """With or without a unit, or a name as in "x = 5"."""
    return parse_number(Quantity.read(_named(tidied(answer))[1]).value) is not None


@dataclass(frozen=True)
class Equality:
    algebra: Callable[[str, str], bool]
    tolerance: Fraction = Fraction(0)  # relative
    is_ordered: bool = False  # whether a list without brackets is

    def __call__(self, answer: str, given: str) -> bool:
        return len(given) <= MAX_ANSWER_CHARACTERS and self._same(tidied(answer), tidied(given))

    def _same(self, answer: str, given: str) -> bool:
        if not given or answer == given:
            return answer == given != ""
        if _INEQUALITY.search(answer + " " + given):
            return self.algebra(*(re.sub(r"^\w ?\\in\b", "", side) for side in (answer, given)))
        (kind, ours), (their_kind, theirs) = _parts(answer), _parts(given)
        if len(ours) == len(theirs) == 1:
            return self._same_statement(ours[0], theirs[0])
        if len(ours) == 1:
            return not their_kind and self._is_said_again(answer, theirs)
        if len(ours) != len(theirs):
            # In "1,234" the comma may part two answers after all.
            parted = re.sub(r",(?=\d)", ", ", given)
            return parted != given and self._same(answer, parted)
        are_sets = {kind, their_kind} <= {"", "{}"} and (kind or not self.is_ordered)
        if are_sets or kind == their_kind == "union":
            return self._same_in_any_order(ours, theirs)
        if not their_kind and all(re.match("[xyz] ?=", part) for part in theirs):
            theirs.sort()  # coordinates
        # With two parts, square brackets are an interval's.
        tuples = {"", "()", "column"} | ({"[]"} if len(ours) > 2 else set())
        alike = kind == their_kind or {kind, their_kind} <= tuples
        return alike and all(map(self._same, ours, theirs))

    def _is_said_again(self, answer: str, parts: list[str]) -> bool:
        """As in "1/2 or 0.5" and "120 minutes or 2 hours", where there is only one value."""
        if all(self._same(answer, part) for part in parts):
            return True
        if len(parts) > 2 or not any(self._same(answer, part) for part in parts):
            return False
        is_fraction = "/" in with_plain_numbers(parts[0]) and "." in parts[1]
        return replace(self, tolerance=Fraction(0))._same(*parts) or (
            is_fraction and _rounds_to(*parts)
        )

    def _same_in_any_order(self, ours: list[str], theirs: list[str]) -> bool:
        for part in ours:
            if (match := next((t for t in theirs if self._same(part, t)), None)) is None:
                return False
            theirs.remove(match)
        return True

    def _same_statement(self, answer: str, given: str) -> bool:
        (name, value), (their_name, their_value) = _named(answer), _named(given)
        if "=" in value or (name and "=" in given and their_name != name):
            return "=" in given and self.algebra(answer, given)
        if "\\approx" in their_value and "\\approx" not in value:
            exact, rounded = (side.strip() for side in their_value.split("\\approx")[:2])
            exact = split_outside_brackets(exact, "=")[-1]
            if is_a_number(exact):
                return _rounds_to(exact, rounded) and (
                    self._same(value, exact) or self._same(value, rounded)
                )
            return self._same(value, rounded if is_a_number(value) or not exact else exact)
        their_value = split_outside_brackets(their_value, "=")[-1]
        if (value, their_value) != (answer, given):
            return self._same(value, their_value)
        if time := as_time(answer):
            return bool(time & as_time(given))
        return self._same_quantity(Quantity.read(answer), Quantity.read(given))

    def _same_quantity(self, ours: Quantity, theirs: Quantity) -> bool:
        if ours.measure and theirs.measure:
            scale = theirs.size / ours.size
            return ours.measure == theirs.measure and self._same_value(ours, theirs, scale)
        if self._same_value(ours, theirs):
            return True
        if "share" in (ours.measure, theirs.measure):
            return self._same_value(ours, theirs, Fraction(100) ** (1 if ours.measure else -1))
        if "angle" in (ours.measure, theirs.measure) and "\\pi" in ours.value + theirs.value:
            radians = (rf"({q.value}) \pi / 180" if q.measure else q.value for q in (ours, theirs))
            return self.algebra(*radians)
        return False

    def _same_value(self, ours: Quantity, theirs: Quantity, scale: Fraction = Fraction(1)) -> bool:
        answer, given = as_digits(ours.value), as_digits(theirs.value)
        expected, found = parse_number(answer), parse_number(given)
        if expected is not None and found is not None:
            slack = rounding_of(answer, ROUNDED_REFERENCE)
            if "." not in answer and expected.denominator > 1:
                slack = rounding_of(given, ROUNDED_REPLY)
            gap = abs(expected - found * scale)
            return gap < slack or gap <= self.tolerance * abs(expected)
        if scale == 1 and answer.replace(" ", "") == given.replace(" ", ""):
            return True
        # As mathematics, "no" would equal "on", 2:30 would equal 1:15, and N2O would equal NO2.
        kinds = _WORDS, _DATE_OR_ROW, _CODE
        is_text = any(kind.fullmatch(side) for kind in kinds for side in (answer, given))
        if is_text or as_time(given):
            return expected is None and normalised(answer) == normalised(given)
        return self.algebra(answer, given if scale == 1 else f"({given}) \\cdot ({scale})")


def _rounds_to(exact: str, rounded: str) -> bool:
    ours, theirs = (parse_number(Quantity.read(side).value) for side in (exact, rounded))
    if ours is None or theirs is None:
        return False
    if "%" in rounded and "%" not in exact:
        ours *= 100
    places = re.search(r"\.(\d+)", rounded)
    return abs(ours - theirs) < Fraction(1, 10 ** len(places[1] if places else ""))


def _named(text: str) -> tuple[str, str]:
    """The x and the 5 of "x = 5"."""
    found = _NAME.match(text)
    return (found[1].replace(" ", ""), text[found.end() :]) if found else ("", text)


def _parts(text: str) -> tuple[str, list[str]]:
    """What holds a compound answer together, and its parts."""
    if parse_number(Quantity.read(text).value) is not None:
        return "", [text]
    if len(split_outside_brackets(text, _COMMA)) == 1 and "=" not in (value := _named(text)[1]):
        kind, parts = _compound(value)
        if kind:
            return kind, parts
    return "", _listed(text)


def _compound(text: str) -> tuple[str, list[str]]:
    if matrix := _MATRIX.fullmatch(text):
        rows = [row.strip() for row in matrix[1].split("\\\\") if row.strip()]
        cells = [cell.strip() for row in rows for cell in row.split("&")]
        return "column" if len(cells) == len(rows) else f"{len(rows)} rows", cells
    if len(intervals := split_outside_brackets(text, r"\\cup")) > 1:
        return "union", intervals
    brackets, inside = unbracketed(text)
    return brackets, _listed(inside)


def _listed(text: str) -> list[str]:
    parts = []
    for part in split_outside_brackets(text, _COMMA):
        both = part.count("\\pm") == 1
        parts += [part.replace("\\pm", sign) for sign in "+-"] if both else [part]
    return parts
