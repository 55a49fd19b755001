"""Prompt wording that users write, with `{placeholders}`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import AfterValidator

from reflectory.images.references import REFERENCE


@dataclass(frozen=True)
class Context:
    """A message that holds private text. Only `private` may be shortened to fit a model."""

    before: str
    private: str
    after: str

    def __str__(self) -> str:
        return self.before + self.private + self.after


def fill(wording: str, **values: str) -> str:
    """Fill the named placeholders in one pass; other braces, as in `\\boxed{}`, are text."""
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), wording)


def in_context(wording: str, placeholder: str, private: str, **values: str) -> Context:
    """A message with `private` text at `{placeholder}`, which is shortened if it does not fit."""
    before, _, after = wording.partition(f"{{{placeholder}}}")
    return Context(fill(before, **values), private, fill(after, **values))


def with_placeholders(*names: str) -> AfterValidator:
    """A validator for wording that must hold each of these placeholders exactly once."""

    def check(wording: str) -> str:
        for name in names:
            if wording.count(f"{{{name}}}") != 1:
                raise ValueError(f"the wording must contain {{{name}}} exactly once")
        return wording

    return AfterValidator(check)


@dataclass(frozen=True)
class ContextBank:
    """Private texts for some problems, and the wording that shows one to a model."""

    name: str
    texts: Mapping[str, Sequence[str]]  # by problem id
    wording: str
    placeholder: str

    def show(self, question: str, text: str) -> Context:
        return in_context(self.wording, self.placeholder, text, question=question)


def without_middle(text: str, most_characters: int) -> str:
    if len(text) <= most_characters:
        return text
    head, tail = most_characters // 2, len(text) - most_characters // 2
    for image in REFERENCE.finditer(text):  # one that would be cut is left out
        head = image.start() if image.start() < head < image.end() else head
        tail = image.end() if image.start() < tail < image.end() else tail
    return f"{text[:head]} [...] {text[tail:]}"
