"""The answers that a reply gives on its way, and not only its last."""

import re
from dataclasses import dataclass

from reflectory.tasks.grading.final_answer import standing_answers
from reflectory.tasks.grading.number_reader import NumberReader
from reflectory.tasks.grading.statements import Form, sentences, statements_in

# A number, a formula, one word or a name, unlike "the answer should be a whole number".
_IS_A_VALUE = re.compile(
    r"(?:about |approximately |\w ?= ?)?[-€£(]*\d|\\[a-z]|\\[(\[] ?\S"
    r"|\S*\w\S*$|[A-Z]\w*(?: [A-Z]\w*)+$"
)


@dataclass(frozen=True)
class Candidate:
    sentence: str
    answer: str
    end: int  # in characters


def reasoning_of(response: str) -> str:
    """Its thinking block, or all of it if it has none."""
    return response.partition("</think>")[0].replace("<think>", "").strip()


def candidates(reasoning: str) -> list[Candidate]:
    """Sentences that mark something as the answer, as with a box or "the answer is"."""
    found = (Candidate(text, stated_answer(text), end) for text, end in sentences(reasoning))
    return [candidate for candidate in found if candidate.answer]


def answer_in(reply: str) -> str:
    """What it marks as its answer, or else the number that it ends on. Empty if neither."""
    return stated_answer(reply) or ", ".join(standing_answers(reply, "", NumberReader("", reply)))


def stated_answer(text: str) -> str:
    given = [statement for statement in statements_in(text) if statement.form > Form.PLAIN]
    if not given:
        return ""
    last = max(reversed(given), key=lambda statement: statement.form)
    stated = last.text.strip(" .*$:")
    return last.text if last.form is Form.MARKED else stated if _IS_A_VALUE.match(stated) else ""
