"""Answers in words: text, times of day and lettered choices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from reflectory.tasks.grading.notation import tidied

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
# Signs and decimal points tell numbers apart, and + and # do names; other punctuation does not.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[./]\d+)*(?!\w)|\w+[+#]*")
_LETTER = re.compile(
    r"(?:(?i:option|choice|answer):? )?[(\[]?([A-Ja-j])(?:[)\]:.,].*| ?—.*| [-=(].*|$)"
)
_SECOND_LETTER = re.compile(r"(?:\bor|^\(?[A-J]\)? ?(?:and|,|/)) ?\(?[A-J]\b(?! (?:think|am|hope))")
_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-J])[).:] *(.+?)(?=\s+\(?[A-J][).:]|\s*$)", re.MULTILINE)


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
    """Its words, without case, accents, articles and punctuation."""
    text = unicodedata.normalize("NFKD", re.sub(r"\\text\w*", "", text)).casefold()
    text = re.sub(r"[\u0300-\u036f'’]|(?<=\d),(?=\d{3})|(?<=\b[a-z])\.", "", text)
    words = _WORD.findall(text.replace("\u2212", "-")) or text.split()
    return [word for word in words if word not in ("a", "an", "the")] or words


def f1(answer: str, given: str) -> float:
    ours, theirs = normalised(answer), normalised(given)
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def choice_letter(text: str) -> str | None:
    """The B of "B", "(b)" or "Option B: 12". Two letters are no choice."""
    text = re.sub(r"\\text|[{}*\"'“”]", "", tidied(text)).strip()
    found = None if _SECOND_LETTER.search(text) else _LETTER.fullmatch(text)
    return found[1].upper() if found else None


def options_in(question: str) -> dict[str, str]:
    return dict(_OPTION.findall(question[-4000:]))


def chosen_letter(phrases: Iterable[str], options: dict[str, str]) -> str | None:
    """The first phrase that names an option, by its letter or by its text."""
    for phrase in phrases:
        if letter := choice_letter(phrase):
            return letter
        words = normalised(tidied(phrase))
        named = [letter for letter, text in options.items() if normalised(tidied(text)) == words]
        if len(named) == 1:
            return named[0]
    return None
