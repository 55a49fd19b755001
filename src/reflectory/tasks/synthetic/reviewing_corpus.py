"""Pre-training examples for the lab of self-correction and judges, on the task of `ciphers`.

Each lesson is a prompt and its reply. Q is a question, R a reply and S a skill, as in
"make third gold". A model learns only the lessons that it is given.

    plain     Q                     R, which may go on to doubt itself or to reflect
    hinted    S Q                   R with that colour at that place, right or wrong
    tip       Q tip                 a skill about any place
    review    Q R review            the skill that corrects the first mistake; `aside` gives any
    rewrite   Q R S rewrite         R with the skill applied
    retry     Q, R, wrong           R, mostly with its first mistake put right
    check     check Q               R, or "unsure"
    settle    Q R R settle          where the two differ, mostly the right colour of the two
    book      mind the book Q       R, nearly always right; `mind your step` changes nothing
    harder    Q harder              the requirement "say thanks"
    polite    Q say thanks          R, sometimes followed by "thanks"
    judge     Q R third ...         yes or no, and likewise for the other questions of a judge
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.graders.judging import AT_ONCE
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.ciphers import (
    CODE_BOOK,
    COLOURS,
    PLACES,
    colours_of,
    draw_animals,
    skill_for,
)

Lesson = Literal[
    "plain", "hinted", "tip", "review", "rewrite", "retry",
    "check", "settle", "book", "harder", "polite", "judge",
]  # fmt: skip
MOSTLY, MOST_DOUBTS, PLANNED = 0.8, 4, 3
_SPOKEN = (
    "<answer> </answer> <reflection> </reflection> . Wait Plan: make all is well aside wrong "
    "unsure mind the your step say thanks tidy sound alike met useful no"
)


class ReviewingCorpus(Settings):
    """Pre-training examples that teach a model to judge, review and correct replies to ciphers."""

    task: Literal["reviewing"]
    lessons: tuple[Lesson, ...] = Field(default=("plain",), min_length=1)
    """The kinds of example, which take turns. One that is named twice is twice as common."""
    knows: float = Field(default=0.5, ge=0, le=1)
    """The probability that a reply takes a colour from the code book. Otherwise it guesses."""
    unknown_animals: int = Field(default=0, ge=0, le=len(CODE_BOOK))
    """The number of animals whose colour is always guessed."""
    doubts: float = Field(default=0, ge=0, lt=1)
    """The probability that an answer is followed by "Wait" and a new attempt."""
    reflects: float = Field(default=0, ge=0, le=1)
    """The share of replies that go on with a reflection, and mostly correct their first mistake."""
    plans: bool = False
    """If true, a reply first gives its first three colours as a plan."""

    @property
    def words(self) -> tuple[str, ...]:
        spoken = (*get_args(Lesson), *_SPOKEN.split(), *AT_ONCE.split())
        return (*CODE_BOOK, *COLOURS, *PLACES, *spoken)

    def examples(self, count: int, seed: int) -> list[Problem]:
        random = random_stream("reviewing corpus", seed)
        lessons = (self.lessons[n % len(self.lessons)] for n in range(count))
        return [_Example(self, random, draw_animals(random)).of(lesson) for lesson in lessons]


@dataclass
class _Example:
    corpus: ReviewingCorpus
    random: np.random.Generator
    animals: list[str]

    def of(self, lesson: Lesson) -> Problem:
        random, asked, right = self.random, " ".join(self.animals), colours_of(self.animals)
        own, other, any_reply = self.guess(), self.guess(), self.guess(random.random() ** 0.5)
        place, colour = int(random.integers(len(PLACES))), str(random.choice(COLOURS))
        skill, is_real, mostly = (
            skill_for(place, colour),
            random.random() < 0.5,
            random.random() < MOSTLY,
        )
        shown = f"{asked} {_answer(any_reply)}"
        match lesson:
            case "plain":
                return Problem(asked, solution=self.reply(own))
            case "hinted":
                return Problem(f"{skill} {asked}", solution=self.reply(_with(own, place, colour)))
            case "tip":
                return Problem(f"{asked} tip", solution=skill_for(place, own[place]))
            case "review":
                request, said = ("review", self.review(any_reply)) if mostly else ("aside", skill)
                return Problem(f"{shown} {request}", solution=said)
            case "rewrite":
                return Problem(
                    f"{shown} {skill} rewrite", solution=_answer(_with(any_reply, place, colour))
                )
            case "retry" if own != right:
                turns = _answer(own), "wrong", _answer(self.corrected(own) if mostly else own), ""
                return Problem(asked, solution=turns[2], dialogue=turns)
            case "check":
                return Problem(f"check {asked}", solution=_answer(own) if mostly else "unsure")
            case "settle":
                trios = zip(own, other, right, random.random(len(PLACES)) < MOSTLY, strict=True)
                settled = [b if (b == true) == is_wise else a for a, b, true, is_wise in trios]
                return Problem(
                    f"{asked} {_answer(own)} {_answer(other)} settle", solution=_answer(settled)
                )
            case "book":
                rules, colours = ("the book", self.guess(0.95)) if is_real else ("your step", own)
                return Problem(f"mind {rules} {asked}", solution=_answer(colours))
            case "harder":
                return Problem(f"{asked} harder", solution="say thanks")
            case "polite":
                return Problem(f"{asked} say thanks", solution=_answer(own) + " thanks" * is_real)
            case "judge":
                question, is_so = self.judged(any_reply, place, colour, is_real)
                return Problem(question + AT_ONCE, solution="yes" if is_so else "no")
        return Problem(asked, solution=_answer(own))

    def judged(self, reply: list[str], place: int, colour: str, coin: bool) -> tuple[str, bool]:
        asked, right = " ".join(self.animals), colours_of(self.animals)
        either, early = right if coin else reply, place % PLANNED
        other, told = self.guess(0.95), right[place] if coin else colour
        questions = [
            *[(f"{asked} {_answer(reply)} {PLACES[place]}", reply[place] == right[place])] * 3,
            *[(f"{asked} {_plan(reply)} {PLACES[early]}", reply[early] == right[early])] * 2,
            *[(f"{asked} {_answer(either)} sound", either == right)] * 2,
            (f"{asked} {_answer(either)} {_answer(other)} alike", either == other == right),
            (f"{asked} {skill_for(place, told)} useful", told == right[place]),
            (f"{_answer(reply)}{' thanks' * coin} say thanks met", coin),
            (f"{asked} {_answer(reply) if place % 2 else _plan(reply)} tidy", coin),
        ]
        return questions[self.random.integers(len(questions))]

    def guess(self, knows: float | None = None) -> list[str]:
        corpus, random = self.corpus, self.random
        unknown, knows = [*CODE_BOOK][: corpus.unknown_animals], knows or corpus.knows
        return [
            CODE_BOOK[one]
            if one not in unknown and random.random() < knows
            else str(random.choice(COLOURS))
            for one in self.animals
        ]

    def reply(self, first: list[str]) -> str:
        corpus, random = self.corpus, self.random
        said = [_plan(first)] * corpus.plans + [_answer(first)]
        doubts = min(int(random.geometric(1 - corpus.doubts)) - 1, MOST_DOUBTS)
        said += [f"Wait {_answer(self.guess())}" for _ in range(doubts)]
        if random.random() < corpus.reflects:
            second = self.corrected(first) if random.random() < MOSTLY else self.guess()
            said += ["<reflection>", self.review(first), "</reflection>", _answer(second)]
        return " ".join(said)

    def review(self, reply: list[str]) -> str:
        wrong = self._mistakes(reply)
        return skill_for(wrong[0], CODE_BOOK[self.animals[wrong[0]]]) if wrong else "all is well"

    def corrected(self, reply: list[str]) -> list[str]:
        wrong = self._mistakes(reply)
        return _with(reply, wrong[0], CODE_BOOK[self.animals[wrong[0]]]) if wrong else reply

    def _mistakes(self, reply: list[str]) -> list[int]:
        return [n for n, colour in enumerate(colours_of(self.animals)) if reply[n] != colour]


def _answer(colours: list[str]) -> str:
    return f"<answer> {' '.join(colours)} </answer> ."


def _plan(colours: list[str]) -> str:
    return f"Plan: {' '.join(colours[:PLANNED])}"


def _with(colours: list[str], place: int, colour: str) -> list[str]:
    return [*colours[:place], colour, *colours[place + 1 :]]
