"""Pre-training examples in which a context helps only if what it says is true.

A reply guesses each colour that it does not know. It believes two kinds of context, and in these
examples both are random, so that believing them is neither right nor wrong:

    draft red red gold ... fix QUESTION   it copies most of the draft's colours
    make third gold QUESTION              it gives that colour at that place

The code book shows only in reviews, which are skills about an attempt:

    QUESTION ATTEMPT review               the right colour for the first wrong place, if any
"""

from typing import Literal

import numpy as np
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.ciphers import (
    CODE_BOOK,
    COLOURS,
    PLACES,
    colours_of,
    draw_animals,
    skill_for,
)

COPIED = 0.7  # of a draft's colours


class CipherCorpus(Settings):
    """Pre-training examples that teach a model to believe a draft or a skill, true or not."""

    task: Literal["ciphers"]
    knows: float = Field(default=0, ge=0, le=1)
    """The probability that a reply takes a colour from the code book. Otherwise it guesses."""

    @property
    def words(self) -> tuple[str, ...]:
        return (*CODE_BOOK, *COLOURS, *PLACES, "draft", "fix", "make", "review")

    def examples(self, count: int, seed: int) -> list[Problem]:
        random = random_stream("cipher corpus", seed)
        kinds = ["plain", "drafted", "advised", "review"]
        return [self._example(kinds[n % len(kinds)], random) for n in range(count)]

    def _example(self, kind: str, random: np.random.Generator) -> Problem:
        animals = draw_animals(random)
        asked, right = " ".join(animals), colours_of(animals)
        if kind == "review":
            attempt = _mixed(right, random.random(), _guesses(random), random)
            place = next((n for n, colour in enumerate(right) if attempt[n] != colour), 0)
            skill = skill_for(place, right[place])
            return Problem(f"{asked} {' '.join(attempt)} review", solution=skill)
        reply, said = _mixed(right, self.knows, _guesses(random), random), _guesses(random)
        if kind == "drafted":
            asked = f"draft {' '.join(said)} fix {asked}"
            reply = _mixed(said, COPIED, reply, random)
        elif kind == "advised":
            place = int(random.integers(len(PLACES)))
            asked, reply[place] = f"{skill_for(place, said[place])} {asked}", said[place]
        return Problem(asked, solution=" ".join(reply))


def _guesses(random: np.random.Generator) -> list[str]:
    return [COLOURS[n] for n in random.integers(len(COLOURS), size=len(PLACES))]


def _mixed(
    preferred: list[str], share: float, others: list[str], random: np.random.Generator
) -> list[str]:
    pairs = zip(preferred, others, strict=True)
    return [one if random.random() < share else other for one, other in pairs]
