"""Pictures of coloured shapes with small digits in them, and questions with exact answers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from reflectory.images import store
from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.environments.image_bank import zooms_at
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.problems import Problem

if TYPE_CHECKING:
    from PIL.Image import Image

COLOURS = {
    "red": "#e6281e",
    "green": "#28aa3c",
    "blue": "#3c6ef0",
    "yellow": "#f5d71e",
    "purple": "#aa50d2",
    "orange": "#fa8c14",
}
SIDES = {"circle": 0, "square": 4, "triangle": 3}
GRID = 4  # cells along each side. A shape has a cell to itself, so none hides another.
MOST_SHAPES = 10

Kind = Literal["count", "count_kind", "colour", "leftmost", "digit", "digit_sum"]
_DIGITS_READ = {"digit": 1, "digit_sum": 2}


@dataclass(frozen=True)
class Shape:
    kind: str
    colour: str
    digit: int
    x: float  # of its centre, as a share of the width
    y: float


class Scenes(Settings):
    """Generates pictures of coloured shapes, each with a question."""

    questions: Annotated[tuple[Kind, ...], Field(min_length=1)] = ("count", "colour", "leftmost")
    """The kinds of question, which take turns: `count` all the shapes, or those of one kind
    (`count_kind`); name the `colour` of the only shape of its kind, or of the `leftmost` one; read
    the `digit` in a shape, or add those of two shapes (`digit_sum`)."""
    fewest_shapes: int = Field(default=2, ge=1, le=MOST_SHAPES)
    """The fewest shapes in a picture."""
    most_shapes: int = Field(default=6, ge=1, le=MOST_SHAPES)
    """The most shapes in a picture."""
    pixels: int = Field(default=512, ge=32, le=4096)
    """The width and height of a picture."""
    digit_size: float = Field(default=0.03, ge=0, le=0.1)
    """The height of the digits, as a share of the picture's. Small ones can be read only after
    zooming, and with 0 none is drawn."""
    seed: int = 0
    """Sources that differ in this have different pictures."""

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.fewest_shapes > self.most_shapes:
            raise ValueError("`fewest_shapes` is more than `most_shapes`")
        if "digit_sum" in self.questions and self.most_shapes < 2:
            raise ValueError("`digit_sum` needs two shapes: raise `most_shapes`")
        if _DIGITS_READ.keys() & self.questions and self.digit_size * self.pixels < 8:
            raise ValueError("digits under 8 pixels cannot be read: raise `digit_size` or `pixels`")
        return self

    def generate(self, count: int, seed: int, for_test: bool, zooms: bool = False) -> list[Problem]:
        """With `zooms`, a solution is an episode that looks closer at the shapes in question."""
        problems = []
        for number in range(count):
            random = random_stream("scenes", seed, self.seed, int(for_test), number)
            kind = self.questions[number % len(self.questions)]
            shapes, question, answer = self.posed(kind, random)
            image = store.add(self.drawn(shapes))
            places = [(shape.x, shape.y) for shape in shapes[: _DIGITS_READ.get(kind, 0)]]
            dialogue = (*zooms_at(image, places, 1 / GRID), answer, "") if zooms else ()
            solution = transcript(dialogue) or answer
            problems.append(Problem(f"{image}\n{question}", answer, solution, dialogue=dialogue))
        return problems

    def posed(self, kind: Kind, random: np.random.Generator) -> tuple[list[Shape], str, str]:
        """A scene, a question and its answer. The shapes that are asked about come first."""
        while True:
            first, *others = shapes = self._shapes(random)
            alike = [shape for shape in others if shape.kind == first.kind]
            names = [f"{shape.colour} {shape.kind}" for shape in shapes]
            match kind:
                case "count":
                    return shapes, "How many shapes are there?", str(len(shapes))
                case "count_kind":
                    return shapes, f"How many {first.kind}s are there?", str(len(alike) + 1)
                case "colour" if not alike:
                    return shapes, f"What colour is the {first.kind}?", first.colour
                case "leftmost" if all(shape.x > first.x + 0.5 / GRID for shape in others):
                    return shapes, "What colour is the leftmost shape?", first.colour
                case "digit" if names.count(names[0]) == 1:
                    return shapes, f"Which digit is in the {names[0]}?", str(first.digit)
                case "digit_sum" if others and all(names.count(one) == 1 for one in names[:2]):
                    asked = f"What is the sum of the digits in the {names[0]} and the {names[1]}?"
                    return shapes, asked, str(first.digit + others[0].digit)

    def _shapes(self, random: np.random.Generator) -> list[Shape]:
        count = random.integers(self.fewest_shapes, self.most_shapes + 1)
        shapes = []
        for cell in random.permutation(GRID**2)[:count]:
            x, y = (np.array(divmod(cell, GRID)) + random.uniform(0.42, 0.58, 2)) / GRID
            kind, colour = (str(random.choice([*names])) for names in (SIDES, COLOURS))
            shapes.append(Shape(kind, colour, int(random.integers(10)), float(x), float(y)))
        return shapes

    def drawn(self, shapes: list[Shape]) -> "Image":
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (self.pixels, self.pixels), "white")
        pen, radius = ImageDraw.Draw(image), 0.38 * self.pixels / GRID
        for shape in shapes:
            centre, fill = (shape.x * self.pixels, shape.y * self.pixels), COLOURS[shape.colour]
            if sides := SIDES[shape.kind]:
                pen.regular_polygon((centre, 1.1 * radius), sides, fill=fill)
            else:
                pen.circle(centre, radius, fill=fill)
            if height := round(self.digit_size * self.pixels):
                pen.text(centre, str(shape.digit), "black", anchor="mm", font_size=height)
        return image
