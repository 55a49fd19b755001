"""Answers in words: text, spelt numbers and times of day."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise

from reflectory.tasks.grading.languages import UNSPACED
from reflectory.tasks.numbers import with_plain_signs

_SMALL = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SPELT = {name: number for number, name in enumerate(_SMALL)} | {
    f"{name} {_SMALL[ones]}".removesuffix(" zero"): 10 * tens + ones
    for tens, name in enumerate(_TENS, 2)
    for ones in range(10)
}
_TIME = re.compile(r"(\d\d?)(?::(\d\d)|(?= ?[ap]m)) ?([ap]m)?")
SPELT_NUMBER = re.compile(
    r"\b(?:" + "|".join(sorted(_SPELT, key=len, reverse=True)).replace(" ", "[- ]") + r")\b", re.I
)
_ACCENTS = re.compile("(?<=[a-zα-ω])[\u0300-\u036f]+")
_DECORATION = re.compile(
    r"\\text\w*|\\[()\[\]]|['’](?!\()|[$`]"
    r"|^[\s*_]+|(?:[\s*_.?]|(?<!\d)!)+$|(?<![\w)])\*+|\*+(?![\w( ])|\*\*(?= )"
    r"|(?<=\d),(?=\d{3})|(?<=\b[a-z])\."
)
_JOINS_WORDS = re.compile(r"(?<=[^\W\d_])\\?_(?=[^\W\d_])")  # as in lost_card
_JOINED_ARTICLE = re.compile(r"(?<![^\W_])(?:a|an|the)\\?_")  # which tells is_a_cat from is_cat
_NUMBER = r"(?:(?<!\w)-)?(?:\d+|(?<!\w)(?=\.\d))(?:[./:]\d+)*(?!\w)"
_TOKEN = re.compile(rf"[{UNSPACED}]|{_NUMBER}|[^\W{UNSPACED}]+|\S")
# Text with no word, or with a sign of arithmetic, is a formula, in which every mark counts.
_FORMULA = re.compile(r"[=<>^]|^[\W\d]*(?:[a-z][\W\d]+)*[a-z]?$")


def as_digits(text: str) -> str:
    return str(_SPELT.get(text.casefold().replace("-", " "), text))


def as_time(text: str) -> set[int]:
    """The minutes of the day that it could mean. None at all if it is no time."""
    if not (
        found := _TIME.fullmatch(re.sub(r"\\text|[{}.]", "", text).casefold().replace("  ", " "))
    ):
        return set()
    hour, minutes = int(found[1]), int(found[2] or 0)
    hours = {"am": [hour % 12], "pm": [hour % 12 + 12]}.get(found[3])
    return {
        60 * h + minutes for h in hours or ([hour] if hour > 12 else [hour % 12, hour % 12 + 12])
    }


def normalised(text: str) -> list[str]:
    """Its words and symbols, without case, accents, articles and mere punctuation."""
    text = _ACCENTS.sub("", unicodedata.normalize("NFD", with_plain_signs(text).casefold()))
    has_word = re.search(r"[^\W\d_]{3}", text)  # or the underscore marks a subscript
    if has_word and not _JOINED_ARTICLE.search(text):
        text = _JOINS_WORDS.sub(" ", text)
    tokens = _TOKEN.findall(text := _DECORATION.sub("", unicodedata.normalize("NFKC", text)))
    if re.search(r"\d!$|^[a-z]{1,2}-$", text):
        return tokens  # a factorial, or a grade such as B-
    if _FORMULA.search(text) and len(operands := [t for t in tokens if t.isalnum()]) != 1:
        return [token for token in tokens if token not in ',{}"' or not operands] or [text]
    kept = [token for token in tokens if _has_meaning(token)] or tokens
    return [word for word, after in pairwise([*kept, ""]) if not _is_article(word, after)]


def _has_meaning(token: str) -> bool:
    """Letters with their vowel signs, numbers and symbols, as in C++, C# and 5%."""
    kind = unicodedata.category(token[-1])
    return kind[0] in "LMN" or kind in ("Sm", "Sc") or token in "#%"


def _is_article(word: str, after: str) -> bool:
    return word in ("a", "an", "the") and after[:1].isalnum()


def f1(answer: str, given: str) -> float:
    ours, theirs = normalised(answer), normalised(given)
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0
