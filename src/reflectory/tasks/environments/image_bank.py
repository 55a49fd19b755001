"""Tools for looking closer. Each image of an episode has a number, and each result the next one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from reflectory.images.pictures import size_of
from reflectory.images.references import Reference
from reflectory.images.store import MOST_ELONGATION
from reflectory.tasks.environments.interface import Task
from reflectory.tasks.environments.tools import Toolbox
from reflectory.tasks.messages import with_calls

Percent = Annotated[float, Field(ge=0, le=100)]


class ImageBank(Toolbox):
    def __init__(self, max_calls: int) -> None:
        super().__init__(self.zoom, self.rotate, self.flip, max_calls=max_calls)
        self.images: list[Reference] = []

    def reset(self, task: Task) -> None:
        self.images = [*map(Reference.of, task["images"])]

    def zoom(self, image: int, left: Percent, top: Percent, right: Percent, bottom: Percent) -> str:
        """Enlarges a part of an image. The first image is 1, and the edges are in percent."""
        if left >= right or top >= bottom:
            raise ValueError("left must be less than right, and top less than bottom")
        part = self._numbered(image).cropped(left / 100, top / 100, right / 100, bottom / 100)
        if max(size := size_of(str(part))) > MOST_ELONGATION * min(size):
            raise ValueError("that part is too thin")
        return self._added(part)

    def rotate(self, image: int, degrees: Literal[90, 180, 270]) -> str:
        """Turns an image clockwise."""
        return self._added(self._numbered(image).turned(degrees // 90))

    def flip(self, image: int) -> str:
        """Mirrors an image from left to right."""
        return self._added(self._numbered(image).mirrored())

    def _numbered(self, number: int) -> Reference:
        if not 1 <= number <= len(self.images):
            raise ValueError(f"there is no image {number}, since there are {len(self.images)}")
        image = self.images[number - 1]
        return image if image.box else replace(image, box=(0, 0, *size_of(str(image))))

    def _added(self, image: Reference) -> str:
        self.images.append(image)
        return f"Image {len(self.images)}: {image}"


def zooms_at(image: str, places: Sequence[tuple[float, float]], width: float) -> Iterator[str]:
    """Turns that enlarge a square around each place, each with its result. Lengths are shares."""
    bank = ImageBank(max_calls=1)
    bank.reset({"images": [image]})
    for x, y in places:
        corners = x - width / 2, y - width / 2, x + width / 2, y + width / 2
        edges = (min(max(round(100 * share), 0), 100) for share in corners)
        arguments = {
            "image": 1,
            **dict(zip(("left", "top", "right", "bottom"), edges, strict=True)),
        }
        yield with_calls("", [{"function": {"name": "zoom", "arguments": arguments}}])
        yield bank.zoom(**arguments)
