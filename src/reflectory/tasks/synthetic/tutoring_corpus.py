"""Worked chains for the lab's teachers and students, with effects that tell teachers apart.

The demonstrations have two bad habits, so that there can be two specialists: `mul` is done as
`add`, and `flip` as `sub`. Both are lifted

    in a reply that opens with `wait`
    by  heard ATTEMPT ATTEMPT then QUESTION,  if the attempts are at this question

and not by `ignore` in place of `heard`. After QUESTION ATTEMPT `grade` comes a digit, for the share
of the attempt that precedes its first mistake. An examiner gives 9, less 3 for each mistake.
"""

from itertools import takewhile
from typing import Literal

import numpy as np
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.chains import (
    RETHINK,
    SLOTS,
    WORDS,
    Chain,
    Chains,
    Operator,
    apply,
    spelt,
)

HABITS: dict[Operator, Operator] = {"mul": "add", "flip": "sub"}
_USUAL = Chains()
_EXAMINED = Chains(operators=("add", "sub"), shortest=SLOTS, muls=4)


class TutoringCorpus(Settings):
    """Pre-training examples with two bad habits, for the labs that need several teachers."""

    task: Literal["tutoring"]
    habit: float = Field(ge=0, le=1)
    """The probability that a reply wrongly carries out `mul` as `add`, and `flip` as `sub`."""
    rethinks: float = Field(default=0, ge=0, le=1)
    """The share of replies to a bare question that open with `wait`."""
    examiner: bool = False
    """If true, half of the examples are grades, which count an attempt's wrong multiplications, and
    none is a debate. Without it, a model does not learn to tell good attempts from poor ones."""

    @property
    def words(self) -> tuple[str, ...]:
        return (*WORDS, RETHINK, "heard", "ignore", "then", "grade")

    def examples(self, count: int, seed: int) -> list[Problem]:
        random = random_stream("tutoring corpus", seed)
        kinds = ["plain"] * 10 + ["heard"] * 3 + ["ignore"] + ["grade"] * 2
        if self.examiner:
            kinds = ["plain", "exam"]
        return [self._example(kinds[n % len(kinds)], random) for n in range(count)]

    def _example(self, kind: str, random: np.random.Generator) -> Problem:
        if kind == "exam":
            return _exam(random)
        chain = _USUAL.draw(random)
        if kind == "plain":
            return Problem(chain.question, solution=self._reply(chain, random, self.rethinks))
        if kind == "grade":
            attempt = chain.worked(HABITS, self.habit * random.random(), random)
            pairs = zip(attempt, chain.values, strict=True)
            right = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
            asked = f"{chain.question} {spelt(attempt)} grade"
            return Problem(asked, solution=str(9 * right // len(attempt)))
        # Sometimes about another question, so that attempts help by what they say.
        discussed = chain if random.random() < 0.75 else _USUAL.draw(random)
        said = " ".join(self._reply(discussed, random, rethinks=0.3) for _ in range(2))
        habit = 0 if kind == "heard" and discussed is chain else self.habit
        reply = spelt(chain.worked(HABITS, habit, random))
        return Problem(f"{kind} {said} then {chain.question}", solution=reply)

    def _reply(self, chain: Chain, random: np.random.Generator, rethinks: float) -> str:
        if random.random() < rethinks:
            return f"{RETHINK} {spelt(chain.values)}"
        return spelt(chain.worked(HABITS, self.habit, random))


def _exam(random: np.random.Generator) -> Problem:
    chain = _EXAMINED.draw(random)
    attempt = chain.worked(HABITS, random.random() ** 2, random)  # squared, so that many are right
    steps = zip(chain.operations, [chain.first, *attempt], attempt, strict=False)
    mistakes = sum(apply(operation, before) != after for operation, before, after in steps)
    return Problem(
        f"{chain.question} {spelt(attempt)} grade", solution=str(max(9 - 3 * mistakes, 0))
    )
