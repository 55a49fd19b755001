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
from reflectory.tasks.grading.text_reader import NOTATION, TextReader, readings
from reflectory.tasks.problems import Problem

_FENCE = re.compile(r"^```\w*|```$")


def by_answer(replies: Sequence[str], question: str, as_text: bool = False) -> list[list[int]]:
    """The places of the replies that agree, in order of appearance. One with no answer is in none.

    With `as_text`, a number in a reply is a word like any other.
    """
    groups: dict[str, list[int]] = {}
    for place, reply in enumerate(replies):
        if answer := answer_of(reply, question, as_text):
            known = (other for other in groups if _agree(other, answer, as_text))
            groups.setdefault(next(known, answer), []).append(place)
    return [*groups.values()]


def answer_of(reply: str, question: str, as_text: bool = False) -> str:
    """A grader knows from the reference what kind of value to seek. Here each kind is tried."""
    reply = visible_reply(reply).strip()

    def found_by(reader: Reader) -> str:
        return " or ".join(standing_answers(reply, question, reader))

    if structure := structure_of(_FENCE.sub("", reply)):
        return structure
    if len(options := options_in(question)) > 1 and (own := found_by(ChoiceReader(options, reply))):
        return own
    truths = (found_by(TruthReader(pair, reply)) for pair in TRUTH_VALUES)
    return (
        stated_answer(reply)
        or next(filter(None, truths), "")
        or ("" if as_text else found_by(NumberReader(question, reply)))
        or [*readings(found_by(TextReader(seeks_formula=False)) or reply, question)][-1]
    )


def _agree(first: str, second: str, as_text: bool) -> bool:
    grader, both = AnswerGrader(), (first, second)
    if as_text or not all(NOTATION.search(one) and grader.can_use(one) for one in both):
        return has_same_words(*both)
    [grade] = grader.grade([Response(Problem("", answer=first), f"\\boxed{{{second}}}")])
    return grade.correct
