"""What the lab's models are pre-trained on: worked chains, with effects planted in them.

The demonstrations have a bad habit, which is to add where they should multiply. Two kinds of
context lift it, and nothing else does:

    draft 7 4 8 ... fix QUESTION    a failed attempt at this question, up to its first mistake
    mind each mul QUESTION          the skill about multiplying

They also show how to look back on an attempt:

    QUESTION ATTEMPT wrong          the skill about its first mistake
    QUESTION ATTEMPT right          the skill about its commonest operator
    QUESTION ATTEMPT aside          a skill about adding or subtracting, whatever happened
"""

from dataclasses import dataclass
from statistics import mode
from typing import Literal

import numpy as np
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.chains import (
    OPERANDS,
    SLOTS,
    WORDS,
    Chain,
    Chains,
    Operator,
    apply,
    spelt,
)

# The attempts in drafts and reviews are an expert's: it seldom has the habit, and sometimes slips.
EXPERT_HABIT, EXPERT_SLIPS = 0.15, 0.02


class ChainCorpus(Settings):
    """Pre-training examples that teach one bad habit, and the prompts that cure it."""

    task: Literal["chains"] = "chains"
    habit: float = Field(ge=0, le=1)
    """The probability that a demonstration wrongly carries out a `mul` as an `add`."""
    operators: tuple[Operator, ...] = Field(default=tuple(OPERANDS), min_length=1)
    """The operations that appear in the corpus. The model never sees the others."""

    @property
    def words(self) -> tuple[str, ...]:
        return (*WORDS, "draft", "fix", "mind", "each", "right", "wrong", "aside")

    def examples(self, count: int, seed: int) -> list[Problem]:
        author = _Author(self, random_stream("chain corpus", seed))
        kinds = [author.plain] * 6 + [author.drafted] * 7 + [author.hinted] * 2 + [author.review]
        return [
            Problem(asked, solution=reply)
            for asked, reply in (kinds[n % len(kinds)]() for n in range(count))
        ]


@dataclass
class _Author:
    """Each kind of example is a prompt and its reply."""

    corpus: ChainCorpus
    random: np.random.Generator

    def __post_init__(self) -> None:
        operators = self.corpus.operators
        self.usual = Chains(operators=operators)
        # Drafts are of full length, so that they too are at a fixed distance.
        self.long = Chains(operators=operators, shortest=SLOTS, muls=2)

    def plain(self) -> tuple[str, str]:
        chain = self.usual.draw(self.random)
        return chain.question, spelt(self._worked(chain, self.corpus.habit))

    def drafted(self) -> tuple[str, str]:
        chain, draft = self._failure()
        careful = _first_mistake(chain, draft) + 1
        if self.random.random() < 0.5:  # so that a draft helps by what it says, not by being there
            chain, careful = self.long.draw(self.random), 0
        reply = self._worked(chain, self.corpus.habit, careful=careful)
        return f"draft {spelt(draft)} fix {chain.question}", spelt(reply)

    def hinted(self) -> tuple[str, str]:
        chain = self.usual.draw(self.random)
        operator = "mul" if self.random.random() < 0.5 else self._another_operator()
        reply = self._worked(chain, 0 if operator == "mul" else self.corpus.habit)
        return f"{_skill(operator)} {chain.question}", spelt(reply)

    def review(self) -> tuple[str, str]:
        chain, attempt = self._failure()
        request = self.random.choice(["wrong", "right", "aside"])
        if request == "wrong":
            operator: str = chain.operations[_first_mistake(chain, attempt)][0]
        elif request == "right":
            attempt, operator = chain.values, mode(operator for operator, _ in chain.operations)
        else:
            operator = self._another_operator()
        return f"{chain.question} {spelt(attempt)} {request}", _skill(operator)

    def _another_operator(self) -> str:
        return "add" if self.random.random() < 0.5 else "sub"

    def _failure(self) -> tuple[Chain, list[int]]:
        chain = self.long.draw(self.random)
        while (attempt := self._worked(chain, EXPERT_HABIT, EXPERT_SLIPS)) == chain.values:
            pass
        return chain, attempt

    def _worked(self, chain: Chain, habit: float, slips: float = 0, careful: int = 0) -> list[int]:
        """The first `careful` steps are free of the habit."""
        values = [chain.first]
        for index, (operator, operand) in enumerate(chain.operations):
            errs = operator == "mul" and index >= careful and self.random.random() < habit
            value = apply(("add" if errs else operator, operand), values[-1])
            values.append(int(self.random.integers(10)) if self.random.random() < slips else value)
        return values[1:]


def _first_mistake(chain: Chain, attempt: list[int]) -> int:
    return next(index for index, value in enumerate(chain.values) if attempt[index] != value)


def _skill(operator: str) -> str:
    return f"mind each {operator}"
