"""Whether the order of a list is part of what a question asks for."""

import re
from functools import lru_cache

_ANY_ORDER = re.compile(
    r"(?i)\b(?:any|no|either) (?:\w+ )?order\b|\border (?:does not|doesn't) matter\b"
)
_AN_ORDER = re.compile(
    r"(?i)\b(?:sort(?:ed)?(?! of)|reorder|alphabeti[sz]e"
    r"|ascending|descending|alphabetically|chronologically"
    r"|(?:order|rank) (?:the|these|them|by)"
    r"|in (?:\w+ ){1,2}order(?! to\b)|in order(?! (?:to|for|that)\b)"
    r"|from (?:the )?(?:\w+est|least|most|first|last|left|right) to)\b"
)
# These also describe what is given, so they count only in the last sentence.
_IMPLIES_AN_ORDER = re.compile(
    r"(?i)\b(?:reversed?|respectively"
    r"|(?:next|first|last) (?:\w+ )?(?:terms|numbers|digits|letters))\b"
)
_EVERY_VALUE = re.compile(r"(?i)\b(?:find all|all (?:the )?(?:possible|values|solutions|roots))\b")
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+")
_ITEM = r"-?\w+(?:\.\d+)?"
_LIST = re.compile(rf"(?<![\w.-]){_ITEM}(?:, ?{_ITEM}){{2,}}")  # of three items or more
_ARGUMENTS = re.compile(r"\w\([^()]*\)")


@lru_cache(maxsize=4096)
def asks_for_order(question: str, answer: str) -> bool:
    """By its English words or, in any language, by listing the answer's items in another order."""
    if _ANY_ORDER.search(question) or all("=" in part for part in answer.split(",")):
        return False
    sentences = _SENTENCE_END.split(question.strip())
    for place, sentence in enumerate(sentences):
        if _EVERY_VALUE.search(sentence):  # what comes before this only sets the scene
            return any(map(_AN_ORDER.search, sentences[place:]))
    is_said = _AN_ORDER.search(question) or _IMPLIES_AN_ORDER.search(sentences[-1])
    return bool(is_said) or _is_rearranged(question, answer)


def _is_rearranged(question: str, answer: str) -> bool:
    items = re.findall(_ITEM, answer)
    lists = (re.findall(_ITEM, found) for found in _LIST.findall(_ARGUMENTS.sub("", question)))
    return any(listed != items and sorted(listed) == sorted(items) for listed in lists)
