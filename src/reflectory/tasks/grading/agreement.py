"""Which replies to one question give the same answer, when there is no reference to go by."""

import re
from collections.abc import Sequence

from reflectory.tasks.graders.answers import AnswerGrader
from reflectory.tasks.graders.base import Response
from reflectory.tasks.grading.candidates import stated_answer
from reflectory.tasks.grading.choice_reader import (
    TRUTH_VALUES,
    ChoiceReader,
    TruthReader,
    options_in,
)
from reflectory.tasks.grading.final_answer import Reader, standing_answers, visible_reply
from reflectory.tasks.grading.matching import has_same_words, structure_of
from reflectory.tasks.grading.number_reader import NumberReader
from reflectory.tasks.grading.ordering import asks_for_order
from reflectory.tasks.grading.text_reader import NOTATION, TextReader, readings
from reflectory.tasks.grading.words import normalised
from reflectory.tasks.numbers import NUMBER
from reflectory.tasks.problems import Problem

_JSON = re.compile(r'(?:\{\s*"|\[\s*[{"]).*[}\]]', re.DOTALL)
_ASKS_WHETHER = re.compile(
    r"(?:^|[.?!:] |\n)(?:is|are|was|were|do|does|did|has|have|will|should)\b[^.?!]*\?\s*$"
    r"|\byes or no\b|\btrue or false\b",
    re.IGNORECASE,
)
_LINKS = {"it", "that", "this", "is", "are", "was", "were"}


def by_answer(replies: Sequence[str], question: str, as_text: bool = False) -> list[list[int]]:
    """The places of the replies that agree, in order of appearance. One with no answer is in none.

    With `as_text`, a number in a reply is a word like any other.
    """
    groups: dict[str, list[int]] = {}
    for place, reply in enumerate(replies):
        if answer := answer_of(reply, question, as_text):
            known = (other for other in groups if _agree(other, answer, question, as_text))
            groups.setdefault(next(known, answer), []).append(place)
    return [*groups.values()]


def answer_of(reply: str, question: str, as_text: bool = False) -> str:
    """A grader knows from the reference what kind of value to seek. Here each kind is tried.

    In doubt, more of the reply counts: a vote that is split does less harm than one that is merged.
    """
    reply = visible_reply(reply).strip()

    def found_by(reader: Reader) -> str:
        return " or ".join(standing_answers(reply, question, reader))

    if (held := _JSON.search(reply)) and (structure := structure_of(held[0])):
        return structure
    if len(options := options_in(question)) > 1 and (own := found_by(ChoiceReader(options, reply))):
        return own
    if stated := stated_answer(reply):
        return stated
    whole, *trimmed = readings(found_by(TextReader(seeks_formula=False)) or reply)
    claim = trimmed[0] if trimmed else whole  # without its reasons
    truth = next(filter(None, (found_by(TruthReader(pair, reply)) for pair in TRUTH_VALUES)), "")
    if truth and (_ASKS_WHETHER.search(question) or normalised(claim)[:1] == [truth]):
        return truth
    given = NUMBER.findall(question)
    is_sum = len(given) > 1 or "=" in reply or {*NUMBER.findall(claim)} - {*given}
    if not as_text and is_sum and (number := found_by(NumberReader(question, reply))):
        return number
    return _what_is_new(claim, question) or truth


def _what_is_new(claim: str, question: str) -> str:
    """So that "The capital is Paris." agrees with "Paris". A bare label keeps all its words."""
    if not _LINKS & {*(words := normalised(claim))}:
        return claim
    known = {*normalised(question), *_LINKS}
    return " ".join(word for word in words if word not in known) or claim


def _agree(first: str, second: str, question: str, as_text: bool) -> bool:
    grader, both = AnswerGrader(), (first, second)
    if as_text or not all(NOTATION.search(one) and grader.can_use(one) for one in both):
        return has_same_words(*both)
    asked = question if "," in first and asks_for_order(question, first) else ""
    [grade] = grader.grade([Response(Problem(asked, answer=first), f"\\boxed{{{second}}}")])
    return grade.correct
