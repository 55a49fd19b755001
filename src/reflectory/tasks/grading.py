"""Finding a reply's final answer and comparing it with the reference."""

import re
from fractions import Fraction

from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS, NUMBER, parse_number, with_plain_numbers

SYMBOLIC_TIMEOUT_SECONDS = 3

_LIST_ITEM = r"\d+[.)] +[A-Za-z*]"
_MARKER = re.compile(
    rf"####(?![ \t]*{_LIST_ITEM})(?=[ \t]*[-$\\\d])|^A:|\banswer is\b:?|(?:^\**|final )answer\**:",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")
# What may stand between a marker and its value, as in "the answer is about $x = 3 + 4 = 7$".
_LEAD_IN = re.compile(
    r"(?:[\s*$:]|\\[($\[]|about |approximately |[a-zA-Z] ?=)*"
    r"(?:(?:[-+*/×÷x^()\d.,$= ]|\\times|\\cdot|\\div)*=[ $*]*)?"
)
_LEADS_TO_CIRCUMSTANCE = re.compile(
    r"(?: (?!result)[a-z]+){0,3} (?:in|after|over|within|among|for) "
)
_COUNTED = re.compile(r" (?!dollar|cent|euro|pound)[a-z]")
# Beside these, digits are only part of a value: a power, a root, a multiple of pi or a time.
_BINDS_NEXT = re.compile(r"(?:[\^√]|\\sqrt|\\[dt]?frac|\}\{|\d:)\{?$")
_BINDS_PREVIOUS = re.compile(r"\^|:\d|\}\{| ?(?:[√π]|\\sqrt|\\pi)")
_WORDS_OR_TIME = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*|\d+:\d\d")


def is_correct(answer: str, response: str) -> bool:
    reply = visible_reply(response).replace("\u2212", "-")
    expected = parse_number(answer)
    boxed = last_boxed(reply)
    if boxed is not None:
        given = parse_number(boxed)
        if expected is not None and given is not None:
            return _same_number(answer, expected, given)
        return _same_expression(answer, boxed)
    if expected is None:
        return _same_expression(answer, _stated_answer(reply) or reply.strip().rpartition("\n")[2])
    if (number := _final_number(with_plain_numbers(reply))) is None:
        return False
    text, (start, end) = number.string, number.span()
    before = text[max(start - MAX_ANSWER_CHARACTERS, 0) : start]
    if _BINDS_NEXT.search(before) or _BINDS_PREVIOUS.match(text, end):
        whole = re.split(r"[\s$=]", before)[-1] + re.split(r"[$=]|\s(?!\\)", text[start:])[0]
        return ":" not in whole and _same_expression(answer, whole)
    given = parse_number(number[0])
    return given is not None and _same_number(answer, expected, given)


def is_gradable(answer: str | None) -> bool:
    """Whether any reply could match this reference."""
    if not answer or len(answer) > MAX_ANSWER_CHARACTERS:
        return False
    return last_boxed(f"\\boxed{{{answer}}}") == answer


def visible_reply(response: str) -> str:
    """What follows the thinking block. A block that never closes leaves no reply."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def last_boxed(text: str) -> str | None:
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    start += len("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()]
    return None


def _stated_answer(reply: str) -> str:
    """The sentence after the last "####", "A:" or "the answer is"."""
    markers = list(_MARKER.finditer(reply))
    rest = reply[markers[-1].end() :].lstrip("*") if markers else ""
    return "" if re.match(rf" *\n\s*{_LIST_ITEM}", rest) else _SENTENCE_END.split(rest.strip())[0]


def _final_number(reply: str) -> re.Match[str] | None:
    stated = _stated_answer(reply)[:MAX_ANSWER_CHARACTERS]
    if (lead_in := _LEAD_IN.match(stated)) and (value := NUMBER.match(stated, lead_in.end())):
        return value
    numbers = list(NUMBER.finditer(reply))
    while len(numbers) > 1 and _is_circumstance(reply, numbers[-2], numbers[-1]):
        numbers.pop()
    return numbers[-1] if numbers else None


def _is_circumstance(reply: str, earlier: re.Match[str], later: re.Match[str]) -> bool:
    """Like the 5 of "30 stamps in 5 days", which only qualifies the number before it."""
    between = reply[earlier.end() : later.start()]
    return bool(_LEADS_TO_CIRCUMSTANCE.fullmatch(between) and _COUNTED.match(reply, later.end()))


def _same_number(answer: str, expected: Fraction, given: Fraction) -> bool:
    # A reference such as 0.6666666667 is a rounded fraction, so it holds only to its last digit.
    if rounded := re.search(r"\.0*[1-9]\d{7,}$", answer):
        return abs(expected - given) <= Fraction(1, 10 ** (len(rounded[0]) - 1))
    return expected == given


def _same_expression(answer: str, given: str) -> bool:
    if len(given) > MAX_ANSWER_CHARACTERS or not (given := _bare(given)):
        return False
    answer = _bare(answer)
    if answer.casefold().split() == given.casefold().split():
        return True
    if _WORDS_OR_TIME.fullmatch(answer):
        return False  # as mathematics, "no" would equal "on", and 2:30 would equal 1:15
    import math_verify  # brings in SymPy, which numeric tasks never need

    expected, found = (
        math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=SYMBOLIC_TIMEOUT_SECONDS)
        for text in (answer, given)
    )
    if not math_verify.verify(expected, found, timeout_seconds=SYMBOLIC_TIMEOUT_SECONDS):
        return False
    # It rounds, and so takes any two tiny numbers for equal.
    values = expected[0], found[0]
    if all(getattr(value, "is_number", False) for value in values) and "%" not in answer + given:
        ours, theirs = (value.evalf() for value in values)
        return not ours.is_finite or bool(abs(ours - theirs) <= 1e-5 * abs(ours))
    return True


def _bare(text: str) -> str:
    text = text.strip().removesuffix(".").strip("$* ").removesuffix(".")
    return re.sub(r"^\\text\{([^{}]*)\}$", r"\1", text)
