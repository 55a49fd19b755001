"""The lab's task for content: a code book gives each animal a colour.

"fox owl fox elk bee" is answered by the colour of each animal in turn: "red blue red gold green".
Each colour has as many animals, and a question's animals are drawn independently. So the answer to
one question says nothing about the answer to another, at any place.
"""

from collections.abc import Sequence

import numpy as np

from reflectory.seeding import derive_seed, random_stream
from reflectory.tasks.problems import Problem

COLOURS = ("red", "blue", "gold", "green", "pink", "grey", "black", "white")
PLACES = ("first", "second", "third", "fourth", "fifth")
_ANIMALS = "fox owl elk bee ant bat cat dog eel hen pig ram yak cod emu gnu"
CODE_BOOK = {animal: COLOURS[n % len(COLOURS)] for n, animal in enumerate(_ANIMALS.split())}


def draw_animals(random: np.random.Generator, for_test: bool = False) -> list[str]:
    """A tenth of all questions are for tests, whatever the seed. Nothing is trained on them."""
    every = [*CODE_BOOK]
    while True:
        animals = [every[n] for n in random.integers(len(every), size=len(PLACES))]
        if (derive_seed(" ".join(animals)) % 10 == 0) == for_test:
            return animals


def colours_of(animals: Sequence[str]) -> list[str]:
    return [CODE_BOOK[animal] for animal in animals]


def skill_for(place: int, colour: str) -> str:
    return f"make {PLACES[place]} {colour}"


def generate_ciphers(problems: int, seed: int, for_test: bool) -> list[Problem]:
    random = random_stream("ciphers", seed, for_test)
    questions = [draw_animals(random, for_test) for _ in range(problems)]
    answers = (" ".join(colours_of(animals)) for animals in questions)
    return [
        Problem(" ".join(animals), answer, answer)
        for animals, answer in zip(questions, answers, strict=True)
    ]
