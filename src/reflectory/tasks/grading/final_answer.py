"""What a reply gives as its final answer.

One rule decides: a reply commits to one whole value, or it is wrong. So this module finds every
answer that still stands when the reply ends, without looking at the reference, and the grader
requires all of them to be right. Naming more answers can then never earn more.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Protocol

from reflectory.tasks.grading import languages
from reflectory.tasks.grading.own_part import SECOND_THOUGHTS, part_that_counts
from reflectory.tasks.grading.statements import (
    Form,
    Statement,
    marked_spans,
    statements_in,
)
from reflectory.tasks.grading.text_reader import TextReader
from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS

MOST_STATEMENTS = 200  # that are searched for an answer, from the end
LONGEST_ASIDE = 200  # characters. Any more between two answers is taken for working.
MOST_WORDS = 3  # of a value, as against a description of one

_THINKING = "think|thinking|reasoning|thought|scratchpad|seed:think"
_OPENS_THINKING = re.compile(rf"<(?:{_THINKING})>|\[THINK]|<\|begin_of_thought\|>|◁think▷", re.I)
_CLOSES_THINKING = re.compile(rf"</(?:{_THINKING})>|\[/THINK]|<\|end_of_thought\|>|◁/think▷", re.I)

_WORKING = re.compile(r"\d[^=\n]{0,30}=|\d ?[-+*/×÷] ?\d|\b[Ss]tep \d")
_EXPLANATION = re.compile(r"\n\W*(?:explanation|here(?:'s| is) why)\b", re.IGNORECASE)
_OPTION_LINE = re.compile(r"\n\W{0,4}[A-J][).]")
# A check, a courtesy or a question, with which a reply may end after its answer.
_NO_CONCLUSION = re.compile(
    r"\W*(?:(?:check|verif\w+|note)\W*:|to (?:double-)?(?:check|verify))"
    r"|.{0,40}\b(?:I hope|let me know|feel free|would you like)\b|.*= ?\S+ ?[✓✔]$",
    re.IGNORECASE,
)
_FILLER = rf"(?:[\s,:*]|{languages.DOUBT}|\b(?:be|is|it's|it|the answer|also|even|well)\b)*+"
_OR_VALUE = re.compile(rf"^\W*(?:{languages.OR}|to\b){_FILLER}(.+)", re.IGNORECASE)
# After the box in "[2] hours or 120 minutes" the unit changes, and the value is only said again.
_OR_VALUE_IN_SAME_UNIT = re.compile(rf"^\W*(\w+)\W+{languages.OR}{_FILLER}(.+\1.*)")
_MAYBE_VALUE = re.compile(rf"(?:{languages.DOUBT}|\b(?:can also|should) be\b){_FILLER}(.+)")
_VALUE_AS_WELL = re.compile(rf"(\S+) {languages.ALSO_RIGHT}")
_VALUE_OR = re.compile(rf"(\S+),? {languages.OR}[\s$\\(\[*]*$")
_OFFERS = _OR_VALUE, _OR_VALUE_IN_SAME_UNIT, _MAYBE_VALUE, _VALUE_AS_WELL, _VALUE_OR


class Reader(Protocol):
    """Finds one kind of value, such as a number or an option."""

    def read(self, statement: Statement) -> str:
        """The whole value that the statement gives, or "" if it gives none."""

    def is_bare(self, text: str) -> bool:
        """Whether the text is one value and nothing else."""


def visible_reply(response: str) -> str:
    """The reply without its thinking. A block that never closes holds all that follows it."""
    *thoughts, after = _CLOSES_THINKING.split(response)
    reply = _OPENS_THINKING.split(after)[0]
    if thoughts and not after.strip() and (opening := _OPENS_THINKING.search(thoughts[0])):
        return thoughts[0][: opening.start()]  # the answer came first
    return reply


def shown_reply(response: str) -> str:
    """All that follows a thinking block at its start. No stray tag can hide text from a penalty."""
    if not _OPENS_THINKING.match(response.lstrip()):
        return response
    closing = _CLOSES_THINKING.search(response)
    return response[closing.end() :] if closing else ""


def names_thinking(text: str) -> bool:
    return bool(_OPENS_THINKING.search(text) or _CLOSES_THINKING.search(text))


def after_reflection(reply: str) -> str:
    """What follows its last `<reflection>` block, if it has one."""
    _, closes, after = reply.rpartition("</reflection>")
    return after.strip() if closes else ""


def boxed_answer(text: str) -> str | None:
    """The last box. Boxes that stand side by side, as in "[1] and [2]", are one list."""
    boxes = [span.content for span in marked_spans(text, boxes_only=True)]
    return boxes[-1] or None if boxes else None


def final_text(reply: str, question: str = "") -> str:
    """The marked or stated answer as it is written, or else all of the reply that counts."""
    reply = part_that_counts(reply, question)
    given = [statement for statement in statements_in(reply) if statement.form > Form.PLAIN]
    if not given:
        return reply
    final = _final_among(given, reply)
    return final.text if final.form is Form.MARKED else final.text.removesuffix(".")


def standing_answers(reply: str, question: str, reader: Reader) -> list[str]:
    """The final answer, and then every rival to it that the reply has not withdrawn."""
    # Any words can be read as text, so a plain sentence there does not replace a stated answer.
    later = "" if isinstance(reader, TextReader) else after_reflection(reply)
    if later and (answers := standing_answers(later, question, reader)):
        return answers
    reply = part_that_counts(reply, question)
    statements = statements_in(reply)
    if any(len(statement.text) > MAX_ANSWER_CHARACTERS for statement in statements):
        return []
    if (final := _final_statement(statements, reply, reader)) is None:
        return []
    before = [one for one in reversed(statements) if one.start < final.start]
    after = [one for one in statements if one.start > final.start]
    rivals = [
        *_rivals(final, _not_withdrawn(before, final, reply), reader),
        *_rivals(final, after, reader),
    ]
    if before and final.form is Form.PLAIN and _offer_in(final, reader):
        rivals.append(reader.read(before[0].as_plain()))  # as in "It is 5. Or maybe 6."
    return list(dict.fromkeys(filter(None, [reader.read(final), *rivals])))


def _final_statement(statements: list[Statement], reply: str, reader: Reader) -> Statement | None:
    """The one that is given as the answer, or else the last that has a value."""
    explicit = [one for one in statements if one.form > Form.PLAIN][-MOST_STATEMENTS:]
    if given := list(filter(reader.read, explicit)):
        return _final_among(given, reply)
    if statements and _is_explained(statements[0], reply, reader):
        return statements[0]
    closing = (one.as_plain() for one in reversed(statements) if not _NO_CONCLUSION.match(one.text))
    return next(filter(reader.read, islice(closing, MOST_STATEMENTS)), None)


def _final_among(given: list[Statement], reply: str) -> Statement:
    """The last of the most explicit answers, unless the reply thinks again and states another."""
    final = max(reversed(given), key=lambda statement: statement.form)
    return given[-1] if SECOND_THOUGHTS.search(reply, final.end, given[-1].start) else final


def _is_explained(first: Statement, reply: str, reader: Reader) -> bool:
    """Whether the reply gives its answer first, on a line of its own, and then explains it."""
    rest = reply[first.end :]
    is_prose = rest.startswith("\n\n") and not (_WORKING.search(rest) or _OPTION_LINE.search(rest))
    return bool(
        (is_prose or _EXPLANATION.match(rest)) and reader.is_bare(first.text) and reader.read(first)
    )


def _not_withdrawn(before: list[Statement], final: Statement, reply: str) -> Iterator[Statement]:
    """Going back from the final answer, as far as any working or second thoughts."""
    for statement in before:
        between = reply[statement.end : final.start]
        if (
            len(between) > LONGEST_ASIDE
            or _WORKING.search(between)
            or SECOND_THOUGHTS.search(between)
        ):
            return
        yield statement


def _rivals(final: Statement, others: Iterable[Statement], reader: Reader) -> Iterator[str]:
    """Values that are listed beside the final one, given as answers, or offered in its place."""
    is_listed = True
    for other in islice({one.text: one for one in others}.values(), MOST_STATEMENTS):
        # Before "the answer is 8", a line that holds only "5" is working.
        may_list = other.start > final.start or (
            final.form is Form.PLAIN and reader.is_bare(final.text)
        )
        may_list = may_list and not _is_stray_word(other, final, reader)
        is_listed = is_listed and may_list and reader.is_bare(other.text)
        if is_listed or other.form >= max(final.form, Form.STATED):
            yield reader.read(other)
        elif other.form is Form.STATED:
            yield _if_brief(reader.read(other))
        elif other.start < final.start:
            yield _offer_in(other, reader, [_VALUE_OR])  # "it could be 6" is settled by then
        elif not _NO_CONCLUSION.match(other.text):
            yield _offer_in(other, reader)


def _is_stray_word(other: Statement, final: Statement, reader: Reader) -> bool:
    """Such as "cheers" after "Paris". It goes on with a list only of words like itself."""
    is_alike = final.form is Form.PLAIN and final.text[:1].islower()
    is_later_word = other.start > final.start and other.text[:1].islower()
    return isinstance(reader, TextReader) and is_later_word and not is_alike


def _offer_in(
    statement: Statement, reader: Reader, offers: Iterable[re.Pattern[str]] = _OFFERS
) -> str:
    for found in filter(None, (offer.search(statement.text) for offer in offers)):
        if value := reader.read(Statement(_if_brief(found.groups()[-1]), Form.STATED)):
            return value
    return ""


def _if_brief(text: str) -> str:
    return text if len(text.split()) <= MOST_WORDS else ""
