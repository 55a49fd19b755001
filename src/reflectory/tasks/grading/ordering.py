"""Whether the order of a list is part of what a question asks for."""

import re
from collections import Counter
from functools import lru_cache

_ANY_ORDER = re.compile(r"(?i)\bany order\b|\border (?:does not|doesn't) matter\b")
_AN_ORDER = re.compile(
    r"(?i)\b(?:sort(?:ed)?(?! of)|(?:re)?arrange|reorder|reversed?|respectively|alphabeti[sz]e"
    r"|ascending|descending|alphabetically|chronologically"
    r"|(?:order|rank) (?:the|these|them|by)"
    r"|in (?:\w+ ){1,2}order(?! to\b)|in order(?! (?:to|for|that)\b)"
    r"|from (?:the )?(?:\w+est|least|most|first|last|left|right) to"
    r"|(?:next|first|last) (?:\w+ )?(?:terms|numbers|digits|letters|primes))\b"
)
_ITEM = re.compile(r"\d+(?:\.\d+)?|[^\W\d]+")
_FEWEST_ITEMS = 3  # two roots may well be an equation's two coefficients


@lru_cache(maxsize=4096)
def asks_for_order(question: str, answer: str) -> bool:
    """By its English words or, in any language, by holding the answer's items in another order."""
    if _ANY_ORDER.search(question):
        return False
    return bool(_AN_ORDER.search(question)) or _is_rearranged(question, answer)


def _is_rearranged(question: str, answer: str) -> bool:
    if len(items := _ITEM.findall(answer)) < _FEWEST_ITEMS:
        return False
    wanted = Counter(items)
    listed = (_ITEM.findall(line) for line in re.split(r"[\n=^+*]", question))  # not in a formula
    runs = (own[n : n + len(items)] for own in listed for n, one in enumerate(own) if one in wanted)
    return any(run != items and Counter(run) == wanted for run in runs)
