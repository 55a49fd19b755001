"""Finding a reply's final answer and comparing it with the reference."""

import re
from fractions import Fraction

# Longer answers are not parsed: no reference needs them, and parsers can stall on them.
MAX_ANSWER_CHARACTERS = 400
SYMBOLIC_TIMEOUT_SECONDS = 3

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus sign after a value is a subtraction or a range, not a sign.
NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DECIMAL})(?:/\d+)?")
_MARKER = re.compile(
    r"####(?=[ \t]*[-$\\\d])|^A:|\banswer is:?|(?:^\**|final )answer\**:",
    re.IGNORECASE | re.MULTILINE,
)
_DECORATION = re.compile(r"\\[!,$%]|[$%*]|\\text\{[a-zA-Z .]*\}$|\^\{?\\circ\}?")
_LEADS_TO_CIRCUMSTANCE = re.compile(
    r"(?: (?!result)[a-z]+){0,3} (?:in|after|over|within|among|for) "
)
_COUNTED = re.compile(r" (?!dollar|cent|euro|pound)[a-z]")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")


def is_correct(answer: str, response: str) -> bool:
    reply = visible_reply(response).replace("\u2212", "-")
    expected = parse_number(answer)
    boxed = last_boxed(reply)
    if boxed is not None:
        given = parse_number(boxed)
        if expected is not None and given is not None:
            return _same_number(answer, expected, given)
        return _same_expression(answer, boxed)
    stated = _stated_answer(reply)
    if expected is None:
        return _same_expression(answer, stated or reply.strip().rpartition("\n")[2])
    given = _final_number(stated, reply)
    return given is not None and _same_number(answer, expected, given)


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


def parse_number(text: str) -> Fraction | None:
    """The exact value of text that is one number and nothing else."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    text = text.replace("\u2212", "-").replace("{,}", ",").strip()
    text = _DECORATION.sub("", text).strip().removesuffix(".")
    text = re.sub(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", text)
    if not NUMBER.fullmatch(text):
        return None
    numerator, _, denominator = text.replace(",", "").partition("/")
    divisor = int(denominator or 1)
    return Fraction(numerator) / divisor if divisor else None


def _stated_answer(reply: str) -> str:
    """The sentence after the last "####", "A:" or "the answer is"."""
    markers = list(_MARKER.finditer(reply))
    return _SENTENCE_END.split(reply[markers[-1].end() :].strip())[0] if markers else ""


def _final_number(stated: str, reply: str) -> Fraction | None:
    # In "the answer is 3 + 4 = 7 pens in 2 boxes", the answer follows the last equals sign.
    if first := NUMBER.search(stated.rpartition("=")[2]):
        return parse_number(first[0])
    numbers = list(NUMBER.finditer(reply))
    while len(numbers) > 1 and _is_circumstance(reply, numbers[-2], numbers[-1]):
        numbers.pop()
    return parse_number(numbers[-1][0]) if numbers else None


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
    answer, given = (text.strip().removesuffix(".").strip("$ ") for text in (answer, given))
    if not given or len(given) > MAX_ANSWER_CHARACTERS:
        return False
    if answer.casefold().split() == given.casefold().split():
        return True
    import math_verify  # brings in SymPy, which numeric tasks never need

    expected, found = (
        math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=SYMBOLIC_TIMEOUT_SECONDS)
        for text in (answer, given)
    )
    return bool(math_verify.verify(expected, found, timeout_seconds=SYMBOLIC_TIMEOUT_SECONDS))
