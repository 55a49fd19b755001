"""Telling usable model text from the rest."""

import re
import zlib

from reflectory.tasks.numbers import NUMBER

_WORD = re.compile(r"[^\W\d_]{2,}")
_CALCULATION = re.compile(r"\d\s*(?:[-+*/×÷x^]|\\times|\\cdot|\\div)\s*[$(]?\d")
_REASONING = re.compile(r"\b(?:because|since|which|means)\b", re.IGNORECASE)
_ANSWER_PHRASE = {"the", "final", "answer", "is", "so", "thus", "therefore", "result", "boxed"}
MIN_WORDS = 3


def is_degenerate(text: str) -> bool:
    """Empty, or stuck in a loop."""
    words = text.split()
    phrases = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    repeats_phrases = len(phrases) >= 8 and len(set(phrases)) < len(phrases) / 2
    repeats_characters = len(text.encode()) > 6 * len(zlib.compress(text.encode()))
    return not words or repeats_phrases or repeats_characters


def content_words(text: str) -> int:
    return sum(word.casefold() not in _ANSWER_PHRASE for word in _WORD.findall(text))


def is_answer_only(text: str) -> bool:
    """States a result, as in "Ben has 7 pens.", with no working that could hold a mistake."""
    if _CALCULATION.search(text) or _REASONING.search(text):
        return False
    sentences = re.split(r"(?<=[.!?])\s+", text.strip())
    bare_statement = len(sentences) == 1 and len(NUMBER.findall(text)) <= 1
    return bare_statement or content_words(text) < MIN_WORDS
