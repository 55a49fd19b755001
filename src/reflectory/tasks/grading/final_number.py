"""Finding the number that a reply in prose ends on."""

import re

from reflectory.tasks.grading.final_answer import (
    REASON,
    last_sentence,
    marked_answer,
    stated_answer,
)
from reflectory.tasks.grading.units import UNIT_IN_PROSE
from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS, NUMBER, parse_number, with_plain_numbers

NEARBY = 99  # characters

# What may stand between a marker and its value, as in "the answer is about $x = 3 + 4 = 7$".
_LEAD_IN = re.compile(
    r"(?:[\s*$:€£]|\\[($\[]|about |approximately |[a-zA-Z] ?=)*+"
    r"(?:(?:[-+*/×÷x^()\d.,$=! ]|\\times|\\cdot|\\div)*=[ $*]*)?"
)
_LEADS_TO_CIRCUMSTANCE = re.compile(
    r"(?: (?!result)[a-z]+){0,3} (?:in|after|over|within|among|for) "
)
_COUNTED = re.compile(r" (?!dollar|cent|euro|pound)[a-z]")
# Beside these, digits are only part of a value: a power, a root, a multiple of pi or a time.
_BINDS_NEXT = re.compile(r"(?:[\^√]|sqrt\(?|\\[dt]?frac|\}\{|\d:|(?:π|pi)/)\{?$")
_BINDS_PREVIOUS = re.compile(r"\^(?!\{?\\circ)|:\d|\}\{| ?(?:[√π]|\\sqrt|\\pi|\\overline)|[xyik]\b")
# After these, a number is not what the reply claims: it is denied, or is one part of the claim.
_QUALIFIES_NEXT = re.compile(
    r"(?:\bnot|\bbetween \S+ and|±|\\pm|\b\d*[xy] ?[-+]|[(\[]-?\d+,(?= )"
    r"|\b([a-z]) ?= ?-?\d+\$? and \$?\1 ?=)[ *$]*$"
)
_ROUNDED_FROM = re.compile(r"[\d.]+/\d+ ?(?:≈|\\approx) ?$")
_OR = re.compile(r"[*$]*( [a-z]+)?[*$]*,? \(?or (?:maybe |possibly )?[*$]*")
_GOES_ON = re.compile(r" ?(?:[-+*/×÷]|\\times|\\cdot|\\pm) ?[\d(\\]|, -?\d+[$.]*$")
_POWER_OF_UNIT = re.compile(r"(?<=[a-z}])\^\{?([23])\}?(?!\d)")
_BOLD = re.compile(r"\*\*\$?(-?\d[^*]{0,40})\*\*")


def final_number(reply: str) -> str | None:
    """The number with its unit, or else the expression or the hedge that it is part of."""
    marked, reply = marked_answer(reply)
    if marked is not None:
        return marked
    # Raised digits are no numbers, so "12 cm^2" ends on 12.
    reply = _POWER_OF_UNIT.sub(lambda power: "²³"[power[1] == "3"], with_plain_numbers(reply))
    reply = re.sub(r"(?<=\d):00\b(?! ?[apAP]\.?[mM])", "", reply.replace("\\$", "$"))
    reply = re.sub(r"\bnegative (?=\d)", "-", reply)
    stated = stated_answer(reply)[:MAX_ANSWER_CHARACTERS]
    if (lead_in := _LEAD_IN.match(stated)) and (value := NUMBER.match(stated, lead_in.end())):
        if _GOES_ON.match(stated, value.end()):
            return REASON.split(stated[value.start() :])[0]
        return _hedge(value, NUMBER.search(stated, value.end())) or _with_surroundings(value)
    if len(stressed := _BOLD.findall(last_sentence(reply))) == 1:
        reply = stressed[0]
    numbers = list(NUMBER.finditer(reply))
    while len(numbers) > 1 and _is_circumstance(reply, numbers[-2], numbers[-1]):
        numbers.pop()
    if not numbers:
        return None
    return (_hedge(*numbers[-2:]) if numbers[1:] else None) or _with_surroundings(numbers[-1])


def _hedge(first: re.Match[str], second: re.Match[str] | None) -> str | None:
    """Two answers, as in "18 or 20". In "120 minutes or 2 hours" there is only one."""
    text = first.string
    if not second or not (between := _OR.fullmatch(text, first.end(), second.start())):
        return None
    unit = between[1] or ""
    same_unit = (
        text.startswith(unit, second.end()) if unit else not UNIT_IN_PROSE.match(text, second.end())
    )
    is_rounded = ("/" in first[0]) != ("/" in second[0])
    differ = parse_number(first[0]) != parse_number(second[0]) and not is_rounded
    return f"{first[0]} or {second[0]}" if same_unit and differ else None


def _with_surroundings(number: re.Match[str]) -> str:
    text, (start, end) = number.string, number.span()
    before, after = text[max(start - NEARBY, 0) : start], text[start : end + NEARBY]
    if _BINDS_NEXT.search(before) or _BINDS_PREVIOUS.match(text, end):
        return re.split(r"[\s$=]|\\\(", before)[-1] + re.split(r"[$=]|\\\)|\s(?!\\)", after)[0]
    if _QUALIFIES_NEXT.search(before):
        return ""
    exact, unit = _ROUNDED_FROM.search(before), UNIT_IN_PROSE.match(text, end)
    return (exact[0] if exact else "") + number[0] + (unit[0] if unit else "")


def _is_circumstance(reply: str, earlier: re.Match[str], later: re.Match[str]) -> bool:
    """Like the 5 of "30 stamps in 5 days", which only qualifies the number before it."""
    between = reply[earlier.end() : later.start()]
    if between in (", not ", " and not ", " (not "):
        return True
    return bool(_LEADS_TO_CIRCUMSTANCE.fullmatch(between) and _COUNTED.match(reply, later.end()))
