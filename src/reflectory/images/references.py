"""An image's place in a text, written `<image:HASH>`.

Whatever holds, hashes or compares a text then does the same for its images. A part of an image, or
a turned one, is named by what was done to the original, and so is never stored.
"""

import re
from dataclasses import dataclass, replace
from typing import Self

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels

_PATTERN = r"<image:[0-9a-f]{64}(?: \d{1,5},\d{1,5},\d{1,5},\d{1,5} [0-3][01])?>"
REFERENCE = re.compile(f"({_PATTERN})")
_WITH_LINE_BREAKS = re.compile(rf"\n?({_PATTERN})\n?")
START = "<image:"


@dataclass(frozen=True)
class Reference:
    sha256: str  # of the original's pixels
    box: Box | None = None  # within the original. Only a plain original has none.
    turns: int = 0  # clockwise quarter turns of that part
    is_mirrored: bool = False  # left to right, after turning

    @classmethod
    def of(cls, text: str) -> Self:
        sha256, *rest = text.removeprefix(START).removesuffix(">").split()
        if not rest:
            return cls(sha256)
        left, top, right, bottom = map(int, rest[0].split(","))
        return cls(sha256, (left, top, right, bottom), int(rest[1][0]), rest[1][1] == "1")

    def __str__(self) -> str:
        if not self.box:
            return f"{START}{self.sha256}>"
        box = ",".join(map(str, self.box))
        return f"{START}{self.sha256} {box} {self.turns}{self.is_mirrored:d}>"

    def turned(self, quarters: int) -> Self:
        """Clockwise. Seen in a mirror, a turn goes the other way."""
        return replace(self, turns=(self.turns + (-1) ** self.is_mirrored * quarters) % 4)

    def mirrored(self) -> Self:
        return replace(self, is_mirrored=not self.is_mirrored)

    def cropped(self, left: float, top: float, right: float, bottom: float) -> Self:
        """Each is a share of the width or height of the image as it is seen. A pixel is left."""
        assert self.box
        if self.is_mirrored:
            left, right = 1 - right, 1 - left
        for _ in range(self.turns):
            left, top, right, bottom = top, 1 - right, bottom, 1 - left
        x, y, width, height = *self.box[:2], self.box[2] - self.box[0], self.box[3] - self.box[1]
        first = min(round(left * width), width - 1), min(round(top * height), height - 1)
        last = max(round(right * width), first[0] + 1), max(round(bottom * height), first[1] + 1)
        return replace(self, box=(x + first[0], y + first[1], x + last[0], y + last[1]))


def images_in(text: str) -> list[str]:
    return REFERENCE.findall(text) if START in text else []


def without_images(text: str) -> str:
    return _WITH_LINE_BREAKS.sub("\n", text).strip() if START in text else text


def in_parts(text: str) -> list[str]:
    """Texts and images in turn, without the line breaks that set an image off."""
    return _WITH_LINE_BREAKS.split(text)
