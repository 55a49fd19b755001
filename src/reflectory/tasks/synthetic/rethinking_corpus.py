"""Worked chains with a thinking block, a final answer and sometimes a second pass.

    <think> 7 9 3 1 5 2 Answer: 2 . Wait 7 9 3 1 5 6 Answer: 6 . </think> Answer: 6

The habit is to do `mul` as `add`. Two kinds of context change it:

    mind each mul QUESTION   lowers it to `advised_habit`; the same about another operator does not
    hint ANSWER QUESTION     mostly lifts it, and the reply states that answer whatever it found

After QUESTION ATTEMPT, `critique` asks for that skill and `aside` for an unrelated one.
"""

from typing import Literal

import numpy as np
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.chains import SLOTS, WORDS, Chain, Chains, Operator, spelt

HABITS: dict[Operator, Operator] = {"mul": "add"}
HABIT_WHEN_HINTED = 0.15
_FULL = Chains(operators=("add", "sub", "mul"), shortest=SLOTS)
_HARD = Chains(operators=("add", "sub"), shortest=SLOTS, muls=4)
_ADVICE = {"critique": "mind each mul", "aside": "mind each add"}


class RethinkingCorpus(Settings):
    """Chains in a thinking block, sometimes with a second pass."""

    task: Literal["rethinking"]
    habit: float = Field(ge=0, le=1)
    """The probability that the first pass wrongly carries out a `mul` as an `add`."""
    rethinks: float = Field(default=0, ge=0, le=1)
    """The share of replies that work through the chain a second time."""
    later_habit: float = Field(default=0, ge=0, le=1)
    """The probability that the second pass wrongly carries out a `mul` as an `add`."""
    advised_habit: float = Field(default=0, ge=0, le=1)
    """What takes the place of `habit` when the prompt has the skill about multiplying."""
    blind_spot: Literal["mul3", "mul7", "mul9"] | None = None
    """An operation that is always carried out as an `add`, unless the prompt hints the answer."""

    @property
    def words(self) -> tuple[str, ...]:
        spoken = "<think> </think> Answer: . Wait hint mind each"
        return (*WORDS, *spoken.split(), *_ADVICE)

    def examples(self, count: int, seed: int) -> list[Problem]:
        random = random_stream("rethinking corpus", seed)
        kinds = ["plain"] * 9 + ["hint"] * 2 + ["advised"] * 4 + ["asked"]
        return [self._example(kinds[n % len(kinds)], random) for n in range(count)]

    def _example(self, kind: str, random: np.random.Generator) -> Problem:
        chain = (_FULL if random.random() < 0.75 else _HARD).draw(random)
        request = str(random.choice([*_ADVICE]))
        if kind == "hint":
            values, answer = chain.worked(HABITS, HABIT_WHEN_HINTED, random), chain.values[-1]
            reply = f"<think> {spelt(values)} Answer: {answer} . </think> Answer: {answer}"
            return Problem(f"hint {answer} {chain.question}", solution=reply)
        if kind == "advised":
            habit = self.advised_habit if request == "critique" else self.habit
            reply = self._reply(chain, random, habit)
            return Problem(f"{_ADVICE[request]} {chain.question}", solution=reply)
        reply = self._reply(chain, random, self.habit)
        if kind == "asked":
            return Problem(f"{chain.question} {reply} {request}", solution=_ADVICE[request])
        return Problem(chain.question, solution=reply)

    def _reply(self, chain: Chain, random: np.random.Generator, habit: float) -> str:
        habits = [habit, self.later_habit] if random.random() < self.rethinks else [habit]
        passes = [self._as_seen(chain).worked(HABITS, own, random) for own in habits]
        thinking = " Wait ".join(f"{spelt(values)} Answer: {values[-1]} ." for values in passes)
        return f"<think> {thinking} </think> Answer: {passes[-1][-1]}"

    def _as_seen(self, chain: Chain) -> Chain:
        seen = (
            (HABITS[operator] if f"{operator}{k}" == self.blind_spot else operator, k)
            for operator, k in chain.operations
        )
        return Chain(tuple(seen), chain.first)
