"""Knowing an image again after it was resized or recompressed."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from reflectory.images.pictures import picture

SIDE = 16  # of the thumbnails, which rule out nearly all images at once
COMPARED = 3  # of those with the nearest thumbnails are then opened
LEVELS = 24  # of 255, by which no pixel of two images that are alike differs
MEAN_LEVELS = 3  # the same for their mean colours, which a copy keeps far better


class Lookalikes:
    """Finds the images that look like another, among those that were added."""

    def __init__(self) -> None:
        self._added: list[str] = []
        self._thumbnails = np.empty((0, SIDE * SIDE * 3), np.float32)  # of the first of them

    def add(self, references: Iterable[str]) -> None:
        """They are opened only when another image has to be compared with them."""
        self._added = [*dict.fromkeys([*self._added, *references])]

    def of(self, reference: str) -> list[str]:
        if not self._added:
            return []
        if new := self._added[len(self._thumbnails) :]:
            self._thumbnails = np.concatenate([self._thumbnails, [*map(_thumbnail, new)]])
        gaps = self._thumbnails - _thumbnail(reference)
        nearest = np.einsum("ip,ip->i", gaps, gaps).argsort(kind="stable")[:COMPARED]
        near = (self._added[place] for place in nearest if _is_small(gaps[place]))
        return [one for one in near if one == reference or _alike(one, reference)]


@lru_cache(maxsize=2**16)
def _thumbnail(reference: str) -> np.ndarray:
    return np.asarray(picture(reference).resize((SIDE, SIDE))).ravel()


def _is_small(gap: np.ndarray) -> bool:
    shift = gap.reshape(-1, 3).mean(0)
    return bool(np.abs(gap).max() <= LEVELS and np.abs(shift).max() <= MEAN_LEVELS)


def _alike(one: str, other: str) -> bool:
    """In enough detail to tell two filled-in copies of a form apart."""
    # JPEG smears colours, and resizing frays single pixels, so neither is compared.
    first, second = (picture(reference).convert("L") for reference in (one, other))
    width, height = (max(SIDE, side // 3) for side in map(min, first.size, second.size))
    levels = [np.asarray(image.resize((width, height)), np.int16) for image in (first, second)]
    return bool(np.abs(levels[0] - levels[1]).max() <= LEVELS)
