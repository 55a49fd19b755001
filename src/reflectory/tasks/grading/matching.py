"""Scoring a reply against a reference, by the kind of value that the reference is."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from reflectory.tasks.grading import words
from reflectory.tasks.grading.choice_reader import (
    ChoiceReader,
    TruthReader,
    options_in,
    truth_values_like,
)
from reflectory.tasks.grading.equality import Equality, is_a_number
from reflectory.tasks.grading.final_answer import after_reflection, standing_answers
from reflectory.tasks.grading.languages import has_decimal_comma
from reflectory.tasks.grading.number_reader import NumberReader
from reflectory.tasks.grading.statements import statements_in
from reflectory.tasks.grading.text_reader import NOTATION, TextReader, readings
from reflectory.tasks.numbers import with_decimal_points

Compare = Callable[[str, str], float]  # the reference, and what the reply gives
MOST_JSON_VALUES = 50  # that are tried in one reply
_OPENS_JSON = re.compile(r'\{\s*"|\[\s*[{"]')


def chooses(letters: set[str], reply: str, question: str) -> bool:
    """Exactly these options, and no others."""
    # One option before a reflection and another after it are no list of options.
    for part in filter(None, (after_reflection(reply), reply)):
        if chosen := standing_answers(part, question, ChoiceReader(options_in(question), part)):
            return set("".join(chosen)) == letters
    return False


def equals(answer: str, reply: str, question: str, same: Equality) -> bool:
    """As mathematics."""
    if re.fullmatch(r"-?\d+,\d+", answer) and has_decimal_comma(question):
        answer = with_decimal_points(answer, has_decimal_comma=True)
    if not is_a_number(answer):
        return says(answer, reply, question, same) == 1
    given = standing_answers(reply, question, NumberReader(question, reply))
    return bool(given) and all(same(answer, value) for value in given)


def says(answer: str, reply: str, question: str, compare: Compare) -> float:
    """As text. The worst of the reply's answers counts."""
    if reply.strip() == answer:
        return 1.0  # even if it reads as no statement, as an emoji or "let me know" does
    if pair := truth_values_like(answer):
        given = standing_answers(reply, question, TruthReader(pair, reply))
        return float(given == words.normalised(answer))
    if len(statements_in(answer)) > 1 and has_same_words(answer, reply):
        return 1.0  # no one statement could hold it
    seeks_formula = bool(NOTATION.search(answer)) and not re.search(r"(?<!\\)\b[^\W\d]{3}", answer)
    given = standing_answers(reply, question, TextReader(seeks_formula))
    return min(
        (_best_reading(answer, readings(text, question), compare) for text in given), default=0.0
    )


def _best_reading(answer: str, tried: Iterable[str], compare: Compare) -> float:
    best = 0.0
    for reading in dict.fromkeys(tried):
        if (best := max(best, float(compare(answer, reading)))) == 1:
            break
    return best


def has_same_words(answer: str, given: str) -> bool:
    return words.normalised(answer) == words.normalised(given)


def structure_of(answer: str) -> str | None:
    """One spelling of a JSON object, or of a list that is no interval or vector. Else None."""
    if not re.match(r'\s*(?:\{\s*"|\[\s*[{"])', answer):
        return None
    try:
        return _spelling(json.loads(answer, parse_int=float))
    except (ValueError, RecursionError):
        return None


def holds_structure(structure: str, reply: str) -> bool:
    """Whether all the JSON in the reply is this value, in any layout and order of keys."""
    decoder, found, start = json.JSONDecoder(parse_int=float), set[str](), 0
    reply = later if _OPENS_JSON.search(later := after_reflection(reply)) else reply
    for _ in range(MOST_JSON_VALUES):
        if not (opening := _OPENS_JSON.search(reply, start)):
            return found == {structure}
        try:
            value, start = decoder.raw_decode(reply, opening.start())
            found.add(_spelling(value))
        except (ValueError, RecursionError):
            return False  # a part of broken JSON is not the whole answer
    return False


def _spelling(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
