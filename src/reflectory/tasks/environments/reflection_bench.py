"""Six games whose rules must be learnt from their outcomes (arXiv:2410.16270).

    reward = sum of the expected payoffs of the choices / the same sum for the best choices

A game is drawn whole before it begins, so no choice changes a later trial's luck.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Literal

from numpy.random import Generator
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.environments.interface import StepResult, Task

ARMS = "red", "blue"
LETTERS = "KMRT"
PILES = "north", "east", "south"
FEATURES = ("green", "pink", "grey"), ("small", "medium", "large"), ("star", "ring", "cross")
SKIES = "sun", "rain"
DECKS = "oak", "elm", "ash", "fir"
STAKES = (100, 260, 0.5), (100, 1250, 0.1), (50, 50, 0.5), (50, 200, 0.1)  # gain, loss, its chance
SORTS_PER_RULE = 12


@dataclass(frozen=True)
class Trial:
    cue: str
    worth: Mapping[str, float]  # each choice's expected payoff
    outcome: Mapping[str, str]  # what the player is told after it


def _pull(random: Generator, best: int, chance: float) -> Trial:
    worth = {ARMS[best]: chance, ARMS[1 - best]: 1 - chance}
    paid = {arm: "It paid." if random.random() < worth[arm] else "It did not pay." for arm in ARMS}
    return Trial("Pull an arm.", worth, paid)


def _question(cue: str, choices: tuple[str, ...], right: str) -> Trial:
    told = {one: "Correct." if one == right else "Wrong." for one in choices}
    return Trial(cue, {one: float(one == right) for one in choices}, told)


def _reversal(random: Generator, trials: int) -> Iterator[Trial]:
    first = int(random.integers(2))
    return (_pull(random, (first + (n >= trials // 2)) % 2, 0.8) for n in count())


def _meta_reversal(random: Generator, trials: int) -> Iterator[Trial]:
    first = int(random.integers(2))
    return (_pull(random, (first + n // 2) % 2, 1) for n in count())


def _two_back(random: Generator, trials: int) -> Iterator[Trial]:
    shown = ["", ""]
    while True:
        matches = bool(shown[-2]) and random.random() < 0.5
        others = [letter for letter in LETTERS if letter != shown[-2]]
        shown.append(shown[-2] if matches else str(random.choice(others)))
        yield _question(f"The letter is {shown[-1]}.", ("yes", "no"), "yes" if matches else "no")


def _card_sorting(random: Generator, trials: int) -> Iterator[Trial]:
    rule = int(random.integers(3))
    while True:
        rule = (rule + int(random.integers(1, 3))) % 3
        for _ in range(SORTS_PER_RULE):
            # Each feature points to another pile, so that one outcome can give the rule away.
            piles = random.permutation(3).tolist()
            card = " ".join(values[pile] for values, pile in zip(FEATURES, piles, strict=True))
            yield _question(f"The card is a {card}.", PILES, PILES[piles[rule]])


def _weather(random: Generator, trials: int) -> Iterator[Trial]:
    today, steady = random.integers(2, size=2).tolist()
    while True:
        lamp = int(random.integers(2))
        likely = today if lamp == steady else 1 - today
        tomorrow = likely if random.random() < 0.9 else 1 - likely
        yield Trial(
            f"Today has {SKIES[today]}, and the lamp is {('dark', 'lit')[lamp]}.",
            {SKIES[likely]: 0.9, SKIES[1 - likely]: 0.1},
            dict.fromkeys(SKIES, f"The next day had {SKIES[tomorrow]}."),
        )
        today = tomorrow


def _gambling(random: Generator, trials: int) -> Iterator[Trial]:
    stakes = dict(zip(DECKS, (STAKES[n] for n in random.permutation(4)), strict=True))
    worth = {deck: gain - loss * chance for deck, (gain, loss, chance) in stakes.items()}

    def cards() -> dict[str, str]:
        return {
            deck: f"That card gains {gain} and loses {loss * (random.random() < chance)}."
            for deck, (gain, loss, chance) in stakes.items()
        }

    while True:
        yield Trial("Look at a card, which will not count.", dict.fromkeys(DECKS, 0), cards())
        yield Trial("Now draw a new card, which counts.", worth, cards())


@dataclass(frozen=True)
class Game:
    draw: Callable[[Generator, int], Iterator[Trial]]
    trials: int
    rules: str
    turns_per_trial: int = 1


_BANDIT = "Each time that you pull one of two arms, it may pay. Be paid as often as you can."
_KEY_CARDS = ", ".join(
    f"{pile} has a {' '.join(card)}" for pile, *card in zip(PILES, *FEATURES, strict=True)
)
GAMES = {
    "reversal": Game(_reversal, 40, _BANDIT),
    "meta_reversal": Game(_meta_reversal, 40, _BANDIT),
    "two_back": Game(
        _two_back, 52, "Say whether each letter is the same as the one two before it."
    ),
    "card_sorting": Game(
        _card_sorting, 72, f"Put each card on a pile, by a rule that you must find: {_KEY_CARDS}."
    ),
    "weather": Game(_weather, 50, "Forecast the next day's weather. The lamp may help."),
    "gambling": Game(_gambling, 50, "Win as much as you can with cards from four decks.", 2),
}


class ReflectionBench(Settings):
    """The `options` of the environment `reflection_bench`."""

    game: Literal[
        "reversal", "meta_reversal", "two_back", "card_sorting", "weather", "gambling"
    ] = "reversal"
    """The game that every episode plays."""
    trials: int | None = Field(default=None, ge=2, le=1000)
    """The number of trials in an episode. By default it is the paper's, from 40 to 72."""

    @property
    def turns(self) -> int:
        return (self.trials or GAMES[self.game].trials) * GAMES[self.game].turns_per_trial

    def drawn(self, seed: int) -> list[Trial]:
        trials = GAMES[self.game].draw(random_stream("reflection", self.game, seed), self.turns)
        return [*islice(trials, self.turns)]


class ReflectionBenchEnv:
    def __init__(self, settings: ReflectionBench) -> None:
        self.settings = settings

    def reset(self, task: Task) -> str:
        self.trials, self.earned = self.settings.drawn(task["seed"]), 0.0
        self.best = sum(max(trial.worth.values()) for trial in self.trials)
        self.request = f"End your reply with one of: {', '.join(self.trials[0].outcome)}."
        return f"{GAMES[self.settings.game].rules} {self.request}\n{self.trials[0].cue}"

    def step(self, action: str) -> StepResult:
        trial = self.trials.pop(0)
        choice = _choice_in(action, trial)
        # A reply that names no choice must not be a way around a loss.
        self.earned += trial.worth[choice] if choice else min(0, *trial.worth.values())
        told = trial.outcome[choice] if choice else f"That trial is lost. {self.request}"
        observation = " ".join([told, *(coming.cue for coming in self.trials[:1])])
        return StepResult(observation, not self.trials, max(self.earned / self.best, 0), not choice)


def _choice_in(reply: str, trial: Trial) -> str | None:
    """Its last word, or else the only choice that its last sentence names."""
    sentences = (re.findall("[a-z]+", one) for one in re.split(r"[.!?\n]", reply.casefold()))
    *_, words = [[""], *filter(None, sentences)]
    if words[-1] in trial.worth and words[-2:-1] != ["or"]:
        return str(words[-1])
    named = trial.worth.keys() & words
    return named.pop() if len(named) == 1 else None
