"""The values in a sentence. Each is whole: "4 pi", "less than 5" and "5 to 7" are no numbers."""

import re
from dataclasses import dataclass, replace

from reflectory.tasks.grading import languages
from reflectory.tasks.grading.units import UNIT_IN_PROSE, Quantity
from reflectory.tasks.numbers import with_plain_numbers

NEARBY = 40  # characters before a value, in which words may bear on it

_FUNCTION = r"(?:pi|sqrt|ln|log|exp|sin|cos|tan)(?![a-z])"
_OPERATORS = {"plus": "+", "minus": "-", "times": "*", "multiplied by": "*", "divided by": "/"}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<=\d)!(?=\$|\\\))": " factorial",
        r"\\(?:text\w*|mathrm|mathbf|mbox|boxed) ?\{([^{}]*)\}": r" \1 ",
        r"(?<=\d) (?=\$\d+ [a-z]|\d+-[a-z])": " of ",  # as in "2 $5 bills"
        r"(?i)\b((?:step|day|week|month|year) \d+):": r"\1: ",
        r"(?<=\d)(?=[mg]\b(?![(^]))": " ",
        r"(?<=[\d)])\*\*(?=[\d(])": "^",
        r"<<[^<>]*>>|</?(?:b|i|em|strong)>|__|\b[A-Z]{1,2}(?=\$\d)": "",
        r"\\?[$€£¥₹]|\\[()\[\],;: ]|\\(?:left|right|q?quad|displaystyle)\b|\*\*|[`&\"“”]": "",
        r"(?<=[a-z]{2}) ?\^\{?2\}?(?!\d)|(?<=\d m|./s) ?\^\{?2\}?(?!\d)": "²",
        r"(?<=[a-z]{2}) ?\^\{?3\}?(?!\d)|(?<=\d m) ?\^\{?3\}?(?!\d)": "³",
        r"\b(?:none|nothing)(?= left| remain)": "0",
        r"(?<=\d):00\b(?! ?[apAP]\.?[mM])": "",
        r"(?:\bnegative|(?<![\w)] )\bminus|(?<=\bis )minus|负) ?(?=\d)": "-",
        r"(?<=\d) over (?=\d+(?! ?\w))": "/",
        **{
            rf"(?<=\d) {word} (?=\d|{_FUNCTION}|[b-z]\b)": f" {sign} "
            for word, sign in _OPERATORS.items()
        },
        " {2,}": " ",
    }.items()
]
# One stretch of notation. A letter belongs to it unless it is a word, like the a of "5 a day".
_EXPRESSION = re.compile(
    r"(?:(?<![^\W\d])\d+(?:[.,:]\d+)*(?:[eE][-+]?\d+)?|(?<![\w.])\.\d+"
    rf"|\\[a-zA-Z]+|(?<![a-z]){_FUNCTION}|(?<=\d)[a-zA-Z]\b(?!/)|(?<=\d)[a-zA-Z]\d+"
    r"|(?<![\w'’/])[a-zA-Zα-ω](?![\w'’/])(?! [^\W\d]{2}|\.m\b)"
    r"|[-+*/×÷·^_=<>≤≥≠≈±√π∞°{}()\[\]|]|!(?= ?=)|(?<![\d)]) | (?!\())+"
)
_RESULT_SIGN = re.compile(r"(?<![<>!])=(?![^{]*\})>?")
_LOOSE_START = re.compile(r"^(?:[ )\]]|[a-zA-Z] (?=[\d(a-z])|\*(?! )|-(?=[a-z]))+")
_LOOSE_END = re.compile(r"(?:[ (\[=*/]|-(?<!\d\+))+$")
_CONTINUES = re.compile(r"[+*/×÷·]|- |\\(?:times|cdot|div)")
_QUALIFIER = re.compile(
    rf"(?:(?P<least>{languages.AT_LEAST})|(?P<most>{languages.AT_MOST})|{languages.BEYOND}"
    rf"|{languages.PART_OF}|(?<!left )\bover) ?(?:about |是 )?$"
)
_DENIAL = re.compile(
    rf"{languages.NOT}(?: (?:be|equal|to|exactly|have|get|\w+ed))* ?\(?$"
    r"|\b(?:doubt|n't think)\b[^,]*$"
)
_DENIED = re.compile(rf"(?: \w+)??{languages.DENIED}")
_TIME_SPAN = re.compile(r"\S+ (?:second|minute|hour|day|night|week|month|year)s")
_CHANGES_VALUE = re.compile(rf"[ -]?{languages.CHANGES_VALUE}")
_OPEN_ENDED = re.compile(rf"(?: \w+)?,? ?\(?{languages.OR}(?! (?:\w+ )?\d)(?: \w+| ?[^\W\d]+)")
_ASKS_LEAST = re.compile(rf"{languages.AT_LEAST}|\b(?:least|minim|fewest|smallest|need|must)", re.I)
_ASKS_MOST = re.compile(rf"{languages.AT_MOST}|\b(?:most|maxim|largest|greatest|can\b)", re.I)
_ALTERNATIVE = re.compile(
    rf"{languages.OR}\W*(?:\w+\W+){{0,4}}$|^ ?(?:\w+ )??[oか] ?$"
    rf"|{languages.DOUBT}(?:\W|{languages.IS}|\b(?:it|also|even|well|the|answer|auch)\b)*$"
)
_ALSO_POSSIBLE = re.compile(rf"(?:\w+ )?{languages.ALSO_RIGHT}")
_UNKNOWN_WORD = re.compile(
    rf" (?!{languages.PREPOSITION}|{languages.IS}|{languages.BECAUSE}|\w+s )[^\W\d]+ "
)
_JOINED = re.compile(
    rf" ?(?P<unit>[^\W\d]+ ?)??(?:[,;~/]|,? ?(?:{languages.AND}|{languages.THROUGH}|then)) ?"
)


@dataclass(frozen=True)
class Value:
    text: str
    start: int  # in the sentence
    end: int
    is_result: bool = False  # of a calculation, as in "3 + 4 = 7"
    is_denied: bool = False


def plain_sentence(sentence: str) -> str:
    """Without its markup, and with each number spelt in one way."""
    sentence = with_plain_numbers(languages.with_spaces(sentence))
    for pattern, replacement in _REWRITES:
        sentence = pattern.sub(replacement, sentence)
    return sentence.strip()


def values_in(sentence: str, question: str = "") -> list[Value]:
    """Of a plain sentence. Values that it lists or offers together are one."""
    values: list[Value] = []
    for found in _EXPRESSION.finditer(sentence):
        if value := _value_of(found, question):
            joint = _joint(values[-1], value, sentence) if values else None
            if joint is None:
                values.append(value)
            else:
                first = values[-1]
                values[-1] = replace(first, text=first.text + joint + value.text, end=value.end)
    return values


def _value_of(expression: re.Match[str], question: str) -> Value | None:
    """What the expression comes to, with the words on either side that belong to it."""
    sentence = expression.string
    whole = _balanced(_LOOSE_END.sub("", _LOOSE_START.sub("", expression[0])))
    *working, text = (side.strip() for side in _RESULT_SIGN.split(whole))
    if not re.search(r"\d|\\pi|π|\bpi\b", text):
        return None
    start = expression.start() + expression[0].index(whole)
    end = start + len(whole)
    if unit := UNIT_IN_PROSE.match(sentence, end):
        text, end = text + unit[0], unit.end()
    if more := _CHANGES_VALUE.match(sentence, end) or _OPEN_ENDED.match(sentence, end):
        text, end = text + more[0], more.end()
    is_result = bool(working) and (not working[0] or any(map(str.isdigit, "".join(working))))
    before = sentence[max(start - NEARBY, 0) : start]
    is_period = before.endswith("over ") and _TIME_SPAN.match(sentence, start)  # "over 5 days"
    if not is_result and not is_period and (bound := _QUALIFIER.search(before)):
        # "At least 5" is a whole answer to "how many are needed?".
        asked = _ASKS_LEAST if bound["least"] else _ASKS_MOST if bound["most"] else None
        if not (asked and asked.search(question)):
            text, start = f"{bound[0]} {text}", start - len(bound[0])
    is_denied = bool(_DENIED.match(sentence, end) or (not is_result and _DENIAL.search(before)))
    return Value(f"not {text}" if is_denied else text, start, end, is_result, is_denied)


def _balanced(text: str) -> str:
    """Without brackets that enclose a remark rather than a part of the value."""
    text = re.sub(r"^\(([^()]*)\)$", r"\1", text)
    unclosed = text.count("(") - text.count(")")
    return re.sub(rf"^\({{0,{max(unclosed, 0)}}}|\){{0,{max(-unclosed, 0)}}}$", "", text).strip()


def _joint(first: Value, second: Value, sentence: str) -> str | None:
    """What makes one whole of two neighbours, or None if each stands alone."""
    gap, after = sentence[first.end : second.start], sentence[second.end :].lstrip()
    # In "twice as many, or 2 * 83 = 166", the "or" leads from words to their calculation.
    if second.is_denied or (second.is_result and not first.is_result and len(gap.split()) > 2):
        return None
    if _ALTERNATIVE.search(gap) or _ALSO_POSSIBLE.match(after):
        return " \\approx " if re.search(r"\b(?:about|approximately|roughly) $", gap) else " or "
    if second.is_result:
        return None
    if _CONTINUES.match(second.text):
        return gap
    measures = [Quantity.read(value.text).measure for value in (first, second)]
    if gap.strip() in ("", "and") and measures[0] and measures[1] in (measures[0], None):
        return " "  # as in "5 hours 30 minutes"
    if (joined := _JOINED.fullmatch(gap)) and after.startswith((joined["unit"] or "").strip()):
        return ", "
    # A word that is not known here may be another language's "or".
    if _UNKNOWN_WORD.fullmatch(gap) and not after.strip(".!"):
        return gap
    return ", " if gap == " (" and after.startswith(")") and second.text.isdecimal() else None
