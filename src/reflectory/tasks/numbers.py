"""Numbers as people and models write them."""

import re
from fractions import Fraction

# Longer answers are not parsed: no reference needs them, and parsers can stall on them.
MAX_ANSWER_CHARACTERS = 400

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus sign after a value is a subtraction or a range, not a sign.
NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DECIMAL})(?:/\d+)?")
_FRACTION = re.compile(r"(?:(?<![\d.])(\d{1,9}) ?)?\\[dt]?frac ?(\{\d{1,99}\}|\d)(\{\d{1,99}\}|\d)")
_TYPESETTING = re.compile(r"\\[!,]|\^\{?\\circ\}?|(?<=[a-z}])\^\{?[23]\}?(?!\d)|(?<=\d):00\b")
_DECORATION = re.compile(r"\\[$%]|[$%*]|\\text\{[a-zA-Z .]*\}$")


def with_plain_numbers(text: str) -> str:
    """Spell LaTeX's numbers in digits, and drop degree signs and the powers of units."""
    text = text.replace("\u2212", "-").replace("{,}", ",")
    return _FRACTION.sub(_as_quotient, _TYPESETTING.sub("", text))


def _as_quotient(fraction: re.Match[str]) -> str:
    whole, above, below = (int((part or "0").strip("{}")) for part in fraction.groups())
    return f"{whole * below + above}/{below}"


def parse_number(text: str) -> Fraction | None:
    """The exact value of text that is one number and nothing else."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    text = _DECORATION.sub("", with_plain_numbers(text).strip()).strip().removesuffix(".")
    if not NUMBER.fullmatch(text):
        return None
    numerator, _, denominator = text.replace(",", "").partition("/")
    divisor = int(denominator or 1)
    return Fraction(numerator) / divisor if divisor else None
