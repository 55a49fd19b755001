"""What a model reads: token ids, among which placeholders stand for the parts of images.

A tokenizer gives all images the same placeholder id, so two would be merged by whatever compares
ids. Here a placeholder is a number above every token's, which spells its image's reference.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Tokens = Sequence[int]

FIRST_PLACEHOLDER = 2**32


@dataclass(frozen=True)
class ModelInput:
    ids: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, ids: Tokens) -> "ModelInput":
        return ModelInput((*self.ids, *ids))

    def prefix(self, length: int) -> "ModelInput":
        return ModelInput(self.ids[:length])


def placeholders(reference: str, count: int) -> range:
    first = int.from_bytes(reference.encode()) * FIRST_PLACEHOLDER
    return range(first, first + count)


def meaning_of(placeholder: int) -> tuple[str, int]:
    """Its image's reference, and its place among that image's placeholders."""
    spelt, place = divmod(placeholder, FIRST_PLACEHOLDER)
    return spelt.to_bytes((spelt.bit_length() + 7) // 8).decode(), place


def has_images(tokens: Iterable[int]) -> bool:
    return max(tokens, default=0) >= FIRST_PLACEHOLDER


def images_among(tokens: Iterable[int]) -> dict[int, str]:
    """The reference of each, by the position of its first placeholder."""
    return {
        position: meaning_of(token)[0]
        for position, token in enumerate(tokens)
        if token >= FIRST_PLACEHOLDER and not token % FIRST_PLACEHOLDER
    }


def tokenizers_ids(tokens: Iterable[int], placeholder_id: int) -> list[int]:
    return [placeholder_id if token >= FIRST_PLACEHOLDER else token for token in tokens]
