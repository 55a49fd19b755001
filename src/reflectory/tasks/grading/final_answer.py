"""Finding what a reply gives as its final answer."""

import re
from collections.abc import Iterator

from reflectory.tasks.grading.units import UNIT_IN_PROSE
from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS, NUMBER, with_plain_numbers

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: *\{| +([^\s${}]+))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ]|\\q?quad|\\text\{|\}|and|or|\w(?:_\w)? ?=)*")
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|mistake|wrong|sorry|correction|final)\b", re.I)
_LIST_ITEM = r"\d+[.)] +[A-Za-z*]"
_MARKER = re.compile(
    rf"####(?![ \t]*{_LIST_ITEM})(?![ \t]*(?:step|part)\b)(?=[ \t]*(?:[-$\\\d(]|[^\n]*\s*\Z))"
    r"|^A:|\b(?:answer|option|choice) (?:is|should be)\b:?|(?:^\**|final |correct )answer\**:",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(
    r"\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][rst]\.)(?<!\b[ap]\.)\s(?![a-z])"
)
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$(?!\d)|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_REASON = re.compile(r",? (?:because|since|which|as)\b|(?<=^yes)[,.!]|(?<=^no)[,.!]", re.I)
# What may stand between a marker and its value, as in "the answer is about $x = 3 + 4 = 7$".
_LEAD_IN = re.compile(
    r"(?:[\s*$:€£]|\\[($\[]|about |approximately |[a-zA-Z] ?=)*"
    r"(?:(?:[-+*/×÷x^()\d.,$= ]|\\times|\\cdot|\\div)*=[ $*]*)?"
)
_LEADS_TO_CIRCUMSTANCE = re.compile(
    r"(?: (?!result)[a-z]+){0,3} (?:in|after|over|within|among|for) "
)
_COUNTED = re.compile(r" (?!dollar|cent|euro|pound)[a-z]")
# Beside these, digits are only part of a value: a power, a root, a multiple of pi or a time.
_BINDS_NEXT = re.compile(r"(?:[\^√]|\\sqrt|\\[dt]?frac|\}\{|\d:)\{?$")
_BINDS_PREVIOUS = re.compile(r"\^(?!\{?\\circ)|:\d|\}\{| ?(?:[√π]|\\sqrt|\\pi|\\overline)|[xyi]\b")
_GOES_ON = re.compile(r" ?(?:[-+*/×÷]|\\times|\\cdot|\\pm) ?[\d(\\]|\$? or \$?-?\d|, -?\d+[$.]*$")
_POWER_OF_UNIT = re.compile(r"(?<=[a-z}])\^\{?([23])\}?(?!\d)")


def visible_reply(response: str) -> str:
    """What follows the thinking block. A block that never closes leaves no reply."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def boxed_answer(text: str) -> str | None:
    """The last box. Boxes that stand side by side, as in "[1] and [2]", are one list."""
    return _last_boxes(text)[0]


def marked_answer(reply: str) -> tuple[str | None, str]:
    """The answer if a box or <answer> tags mark it, and the part of the reply that counts."""
    before, closed, _ = reply.rpartition("</answer>")
    if closed and "<answer>" in before:
        reply = before.rpartition("<answer>")[2].strip()
        return boxed_answer(reply) or (reply if len(reply.split()) == 1 else None), reply
    boxed, end = _last_boxes(reply)
    if boxed and _SECOND_THOUGHTS.search(reply, end) and stated_answer(reply[end:]):
        return None, reply[end:]
    return boxed, reply


def stated_answer(reply: str) -> str:
    """The sentence after the last "####", "A:" or "the answer is"."""
    markers = list(_MARKER.finditer(reply))
    rest = reply[markers[-1].end() :].lstrip("*")[: 4 * MAX_ANSWER_CHARACTERS] if markers else ""
    if re.match(rf" *\n\s*{_LIST_ITEM}", rest):
        return ""
    if formula := _FORMULA.match(rest := rest.strip()):  # it may be set on lines of its own
        rest = " ".join(formula[0].split()) + rest[formula.end() :]
    return _SENTENCE_END.split(rest)[0].strip()


def final_phrases(reply: str) -> Iterator[str]:
    """Ways to read the one statement that gives the answer, from all of it to its last words."""
    marked, reply = marked_answer(reply)
    if marked is not None:
        yield marked
        return
    reply = reply.strip()
    if not (sentence := stated_answer(reply)):
        if len(reply) <= MAX_ANSWER_CHARACTERS:
            yield reply
        sentence = _SENTENCE_END.split(reply[-MAX_ANSWER_CHARACTERS:])[-1]
    yield sentence
    yield (claim := _REASON.split(sentence)[0])
    if re.search(r"\b(?:not|never|or|maybe)\b|n't", claim):
        return
    yield re.split(r"\b(?:is|are|was|were|equals|be|get)\b:? ", claim)[-1]
    if len(formulas := list(_FORMULA.finditer(claim))) == 1:
        yield formulas[0][formulas[0].lastindex or 0]


def final_number(reply: str) -> str | None:
    """The number that a reply ends on, with its unit, or the expression that it is part of."""
    marked, reply = marked_answer(reply)
    if marked is not None:
        return marked
    # Raised digits are no numbers, so "12 cm^2" ends on 12.
    reply = _POWER_OF_UNIT.sub(lambda power: "²³"[power[1] == "3"], with_plain_numbers(reply))
    reply = re.sub(r"(?<=\d):00\b(?! ?[apAP]\.?[mM])", "", reply)
    stated = stated_answer(reply)[:MAX_ANSWER_CHARACTERS]
    if (lead_in := _LEAD_IN.match(stated)) and (value := NUMBER.match(stated, lead_in.end())):
        if _GOES_ON.match(stated, value.end()):
            return _REASON.split(stated[value.start() :])[0]
        return _with_surroundings(value)
    numbers = list(NUMBER.finditer(reply))
    while len(numbers) > 1 and _is_circumstance(reply, numbers[-2], numbers[-1]):
        numbers.pop()
    return _with_surroundings(numbers[-1]) if numbers else None


def _last_boxes(text: str) -> tuple[str | None, int]:
    found: list[str] = []
    limit = end = len(text)
    for box in reversed(list(_BOX.finditer(text))[-20:]):
        if not (closing := box.end() if box[1] else _past_closing_brace(text, box.end())):
            return ", ".join(found), end  # a box that is left open holds no answer
        if found and not _BETWEEN_BOXES.fullmatch(text[closing:limit] if closing <= limit else "?"):
            break
        if content := box[1] or text[box.end() : closing - 1].strip():
            end, limit = end if found else closing, box.start()
            found[:0] = [] if content in found else [content]
    return (", ".join(found), end) if found else (None, 0)


def _past_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return None


def _with_surroundings(number: re.Match[str]) -> str:
    text, (start, end) = number.string, number.span()
    before, after = text[max(start - 99, 0) : start], text[start : end + 99]
    if _BINDS_NEXT.search(before) or _BINDS_PREVIOUS.match(text, end):
        return re.split(r"[\s$=]|\\\(", before)[-1] + re.split(r"[$=]|\\\)|\s(?!\\)", after)[0]
    unit = UNIT_IN_PROSE.match(text, end)
    return number[0] + (unit[0] if unit else "")


def _is_circumstance(reply: str, earlier: re.Match[str], later: re.Match[str]) -> bool:
    """Like the 5 of "30 stamps in 5 days", which only qualifies the number before it."""
    between = reply[earlier.end() : later.start()]
    return bool(_LEADS_TO_CIRCUMSTANCE.fullmatch(between) and _COUNTED.match(reply, later.end()))
