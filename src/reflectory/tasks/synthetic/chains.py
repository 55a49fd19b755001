"""The lab's task: a chain of operations on one digit, in a language of a few dozen words.

"add3 mul7 flip2 none none none from 4" is answered by each value in turn, modulo 10: "7 9 3".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed, random_stream
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem

Operator = Literal["add", "sub", "mul", "flip"]
Operation = tuple[Operator, int]

OPERANDS: dict[Operator, tuple[int, ...]] = {
    "add": (1, 2, 3, 4),
    "sub": (1, 2, 3, 4),
    "mul": (3, 7, 9),
    "flip": (1, 2, 3, 4),
}
# Every question has as many slots, so that each step finds its operation at the same distance.
SLOTS = 6
EMPTY, FROM = "none", "from"
RETHINK = "wait"  # a right answer may open with it
WORDS = (
    *map(str, range(10)),
    *(f"{operator}{operand}" for operator, operands in OPERANDS.items() for operand in operands),
    *OPERANDS,
    *(EMPTY, FROM),
)


def apply(operation: Operation, value: int) -> int:
    operator, k = operation
    return {"add": value + k, "sub": value - k, "mul": value * k, "flip": k - value}[operator] % 10


def spelt(values: Sequence[int]) -> str:
    return " ".join(map(str, values))


@dataclass(frozen=True)
class Chain:
    operations: tuple[Operation, ...]
    first: int

    @property
    def question(self) -> str:
        words = [f"{operator}{operand}" for operator, operand in self.operations]
        return " ".join([*words, *[EMPTY] * (SLOTS - len(words)), FROM, str(self.first)])

    @property
    def values(self) -> list[int]:
        values = [self.first]
        for operation in self.operations:
            values.append(apply(operation, values[-1]))
        return values[1:]

    def worked(
        self, habits: Mapping[Operator, Operator], share: float, random: np.random.Generator
    ) -> list[int]:
        """Its values, if such a share of these operators are done as those."""
        values = [self.first]
        for operator, operand in self.operations:
            done = habits.get(operator, operator) if random.random() < share else operator
            values.append(apply((done, operand), values[-1]))
        return values[1:]

    @property
    def is_for_test(self) -> bool:
        """A tenth of all chains are, whatever the seed. Nothing is trained on them."""
        return derive_seed(self.question) % 10 == 0


class Chains(Settings):
    """The lab's task: chains of operations on a digit."""

    operators: tuple[Operator, ...] = Field(default=tuple(OPERANDS), min_length=1)
    """The operations that a chain may contain."""
    shortest: int = Field(default=2, ge=1, le=SLOTS)
    """The fewest operations in a chain. No chain has more than 6."""
    muls: int = Field(default=0, ge=0)
    """The number of operations that are always `mul`. The others are drawn from `operators`."""
    answers: Literal["right", "last", "random"] = "right"
    """What the reference answer is. `right` is every value of the chain, `last` is only its last
    value, and `random` is random values, for control experiments."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.muls > self.shortest:
            raise ValueError("`muls` cannot exceed `shortest`")
        return self

    def draw(self, random: np.random.Generator, for_test: bool = False) -> Chain:
        while True:
            others = random.integers(self.shortest, SLOTS + 1) - self.muls
            operators = [
                self.operators[i] for i in random.integers(len(self.operators), size=others)
            ]
            operators += ["mul"] * self.muls
            random.shuffle(operators)
            operands = (OPERANDS[o][random.integers(len(OPERANDS[o]))] for o in operators)
            chain = Chain(tuple(zip(operators, operands, strict=True)), int(random.integers(10)))
            if chain.is_for_test == for_test:
                return chain

    def generate(self, count: int, seed: int, for_test: bool) -> list[Problem]:
        random = random_stream(self.model_dump_json(), seed, for_test)
        problems: dict[str, Problem] = {}
        repeats = 0
        while len(problems) < count:
            chain = self.draw(random, for_test)
            repeats = repeats + 1 if chain.question in problems else 0
            if repeats > 100:
                raise ReflectoryError(
                    f"There are hardly more than {len(problems):,} such chains. Lower `problems`."
                )
            noise = random.integers(10, size=len(chain.operations)).tolist()
            answer = spelt(
                {"right": chain.values, "last": chain.values[-1:]}.get(self.answers, noise)
            )
            problem = Problem(chain.question, answer, answer, aliases=(f"{RETHINK} {answer}",))
            problems.setdefault(chain.question, problem)
        return list(problems.values())
