"""Cutting a reply into statements, each of which may give an answer.

These patterns run with no time limit, so none may look ahead without a bound.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from reflectory.tasks.grading import languages
from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: ?\{| ([^\s${}]{1,99}))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ]|\\q?quad|\\text\{|\}|and|or|\w(?:_\w)? ?=)*+")
_TAGS = re.compile(
    r"(?:<answer>|<\|begin_of_box\|>)((?:(?!<answer>|<\|begin).)*?)(?:</answer>|<\|end_of_box\|>)",
    re.DOTALL | re.IGNORECASE,
)
_IN_JSON = re.compile(r'"(?:final_)?answer": ?(?:"([^"\n]{1,400})"|(-?[\d.]{1,99}))', re.IGNORECASE)
# What touches a box belongs to its value, as in -[5], "less than [5]", [4]π and "[5] is wrong".
# "At most [5]" is left alone, since that is how a solution states the maximum it was asked for.
_BEFORE_BOX = re.compile(
    rf"(?:(?:{languages.NOT}|{languages.BEYOND}|\btwice)"
    r"(?: be)?[ $*]*(?:\\\( ?)?|(?<![\w.])\d+|(?<![\w-])-|(?:\}|\^|\\sqrt|\\[dt]?frac)\{|\^)$"
)
_AFTER_BOX = re.compile(
    rf" ?(?:\\pi\b|π|\\sqrt\S+|\}}\{{|(?:\+|×|\\times|\\cdot) ?\d+\b(?!.{{0,30}}=))"
    rf"|(?:\$|\\\))?(?: ?{languages.SCALE}|{languages.DENIED})"
)

_MARKER = re.compile(
    r"####(?!#)(?! ?(?:\d{1,3}[.)] [a-z*]|step\b|part\b))"
    r"|\b(?:answer|(?:correct|best) (?:option|choice))s?\*{0,2} ?[:：=]"
    r"|(?:(?:^|\b(?:the|our|your|so) )answer"
    r"|\b(?:final|correct|right|best|exact|real|actual|my) (?:answer|option|choice))s?"
    r"(?: to [\w ]{1,25}?)? (?:is|are|(?:should|must|would|will) be)\b(?!n['’]t)"
    r"(?! (?:indeed |also )?(?:(?:in)?correct|right|wrong|valid|consistent|reasonable)\b):?"
    rf"|{languages.ANSWER}(?: (?:final|corre)\w*)?\*{{0,2}} ?(?:[:：]|{languages.IS}[:：]?)",
    re.IGNORECASE,
)
# After these, a marker speaks of some other answer than the reply's own.
_NOT_ITS_OWN = re.compile(
    r"(?:\b(?:to|if|whether|suppose|assume|say|doubt|might think|wrong|intermediate|second|next"
    r"|other|(?:check|verify) (?:our|the|this))\W|^if\b.*\b(?:asked|were|had)\b.*)$",
    re.IGNORECASE,
)
_OTHER_OPTION = re.compile(r"^\W{0,4}[B-J]:", re.MULTILINE)
_DISPLAYED = re.compile(r"\$\$.{1,400}?\$\$|\\\[.{1,400}?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(
    r"\n|(?<=[。！？।])"
    r"|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][rst]\.)(?<!\b[ap]\.)(?<!\.[eg]\.)"
    r"(?<!^\d\.)(?<!# \d\.)\s(?![a-z=])",
    re.MULTILINE,
)
_LIST_MARK = re.compile(r"^(?:(?:[-*•]|#+|\d{1,2}[.)](?! [\d. ]*$)) +){1,2}")


class Form(IntEnum):
    """How explicitly something is given as the answer."""

    PLAIN = 0  # any sentence
    STATED = 1  # after "the answer is", "Answer:" or "####"
    MARKED = 2  # in a box, <answer> tags or JSON


@dataclass(frozen=True)
class Statement:
    text: str
    form: Form
    start: int = 0  # in characters of the reply
    end: int = 0

    def as_plain(self) -> "Statement":
        return replace(self, form=Form.PLAIN)


class Span(NamedTuple):
    start: int
    end: int
    content: str


def sentences(text: str) -> Iterator[tuple[str, int]]:
    """Each with the place where it ends. A displayed formula is not cut at its line breaks."""
    text = _DISPLAYED.sub(lambda formula: formula[0].replace("\n", " "), text)
    start = 0
    for end in (*(gap.start() for gap in _SENTENCE_END.finditer(text)), len(text)):
        if sentence := text[start:end].strip():
            yield sentence, end
        start = end


def statements_in(reply: str) -> list[Statement]:
    """All of the reply, in order."""
    found: list[Statement] = []
    start = 0
    for span in marked_spans(reply):
        span = _with_what_touches_it(span, reply, start)
        found += _unmarked(reply[start : span.start], start)
        is_stated = found and found[-1].form is Form.STATED
        if is_stated and not re.search(r"[\n.。]\W*$", reply[found[-1].end - 1 : span.start]):
            found[-1] = found[-1].as_plain()  # it only leads up to the mark
        if span.content:
            found.append(Statement(span.content, Form.MARKED, span.start, span.end))
        start = span.end
    found += _unmarked(reply[start:], start)
    if any(statement.form for statement in found) or _OTHER_OPTION.search(reply):
        return found
    # Where nothing else is marked, and it is no option's letter, "A:" is short for "Answer:".
    return [
        replace(one, text=one.text[2:].strip(), form=Form.STATED) if one.text[:2] == "A:" else one
        for one in found
    ]


def _with_what_touches_it(span: Span, reply: str, earliest: int) -> Span:
    before = _BEFORE_BOX.search(reply, max(span.start - 30, earliest), span.start)
    if before and span.content:
        span = Span(before.start(), span.end, f"{before[0]} {span.content}")
    if after := _AFTER_BOX.match(reply, span.end):
        span = Span(span.start, after.end(), f"{span.content} {after[0]}")
    return span


def _unmarked(text: str, offset: int) -> Iterator[Statement]:
    """Sentences, each cut at its markers. A marker that ends a line speaks for the next."""
    form = Form.PLAIN
    for sentence, end in sentences(text):
        start = offset + end - len(sentence)
        markers = [
            marker.span()
            for marker in _MARKER.finditer(sentence)
            if not _NOT_ITS_OWN.search(sentence[max(marker.start() - 99, 0) : marker.start()])
        ]
        for (_, first), (last, _) in pairwise([(0, 0), *markers, (len(sentence), 0)]):
            form = Form.STATED if first else form
            piece = " ".join(_LIST_MARK.sub("", sentence[first:last]).split())
            if any(map(str.isalnum, piece)) or (form and piece.strip("*:$\\[( ")):
                piece = piece[:MAX_ANSWER_CHARACTERS] if form else piece[-MAX_ANSWER_CHARACTERS:]
                yield Statement(re.sub(r"^\*+ ", "", piece), form, start + first, start + last)
                form = Form.PLAIN


def marked_spans(text: str, boxes_only: bool = False) -> list[Span]:
    """Boxes, <answer> tags and JSON answers, in order. One inside another is part of that."""
    spans = _boxes(text)
    if not boxes_only:
        for tags in _TAGS.finditer(text):
            content = " or ".join(box.content for box in _boxes(tags[1])) or tags[1].strip()
            spans.append(Span(*tags.span(), content))
        for field in _IN_JSON.finditer(text):
            spans.append(Span(*field.span(), (field[1] or field[2]).replace("\\\\", "\\")))
    outermost: list[Span] = []
    for span in sorted(spans):
        if not outermost or span.start >= outermost[-1].end:
            outermost.append(span)
    return outermost


def _boxes(text: str) -> list[Span]:
    """Those that stand side by side are one list. One that is left open holds nothing."""
    boxes: list[Span] = []
    listed: list[str] = []
    start = 0
    while box := _BOX.search(text, start):
        if not (end := box.end() if box[1] else _past_closing_brace(text, box.end())):
            return [*boxes, Span(box.start(), len(text), "")]
        content = box[1] or text[box.end() : end - 1].strip()
        if content and boxes and _BETWEEN_BOXES.fullmatch(text, boxes[-1].end, box.start()):
            listed += [content] * (content not in listed[:20])
            boxes[-1] = Span(boxes[-1].start, end, ", ".join(listed[:20]))
        elif content:
            listed = [content]
            boxes.append(Span(box.start(), end, content))
        start = end
    return boxes


def _past_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return None
