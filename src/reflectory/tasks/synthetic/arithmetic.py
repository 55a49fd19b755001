"""The built-in generator of arithmetic word problems."""

import operator
from dataclasses import dataclass

import numpy as np

from reflectory.seeding import random_stream
from reflectory.tasks.problems import Problem

NAMES = (
    "Ava", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jade", "Kofi", "Lena",
    "Mateo", "Nina", "Omar", "Priya", "Rosa", "Sam", "Tara", "Yuki",
)  # fmt: skip
THINGS = (
    "apples", "pencils", "stickers", "marbles", "books", "cookies", "stamps", "shells", "cards",
    "buttons", "oranges", "crayons", "balloons", "coins", "beads", "plums",
)  # fmt: skip
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_METHODS = {
    "+": "add up both amounts",
    "-": "take one amount away",
    "*": "multiply size by count",
    "/": "divide into equal shares",
}


@dataclass(frozen=True)
class Template:
    """`operations` apply left to right to the numbers a, b and c."""

    operations: str
    text: str


# fmt: off
TRAINING_TEMPLATES = (
    Template("+", "{x} has {a} {things} and finds {b} more. How many {things} does {x} have now?"),
    Template("+", "{x} gave away {a} {things} and has {b} left. How many did {x} have at first?"),
    Template("+", "{x} has {a} {things}. {y} has {b} more than {x}. How many does {y} have?"),
    Template("+", "A shop sold {a} {things} on Monday and {b} on Friday. How many in total?"),
    Template("+", "After losing {b} {things}, {x} has {a}. How many did {x} start with?"),
    Template("+", "There are {a} {things} in a jar. {x} adds {b}. How many are in the jar?"),
    Template("+", "{x} is {a} years old. How old will {x} be in {b} years?"),
    Template("+", "{x} picked {a} {things} and {y} picked {b}. How many did the two pick?"),
    Template("-", "{x} has {a} {things}. {y} has {b} fewer than {x}. How many does {y} have?"),
    Template("-", "{x} had {a} {things}, lost some and now has {b}. How many were lost?"),
    Template("-", "A class has {a} pupils. {b} of them are girls. How many are boys?"),
    Template("-", "{x} got {b} more {things} and now has {a}. How many did {x} have before?"),
    Template("-", "{x} and {y} have {a} {things} together. {x} has {b}. How many has {y}?"),
    Template("*", "One ticket costs {a} dollars. How many dollars do {b} tickets cost?"),
    Template("*", "{x} gave {a} {things} to each of {b} friends. How many did {x} give away?"),
    Template("-", "{x} had {a} {things} and gave {b} to {y}. How many does {x} have left?"),
    Template("-", "{x} has {a} {things} and {y} has {b}. How many more does {x} have than {y}?"),
    Template("-", "{x} needs {a} {things} and already has {b}. How many more does {x} need?"),
    Template("-", "{x} had {b} {things}, bought some more and now has {a}. How many were bought?"),
    Template("*", "{x} has {b} boxes with {a} {things} in each. How many {things} is that?"),
    Template("*", "{x} collects {a} {things} every day. How many does {x} collect in {b} days?"),
    Template("*", "{x} has {a} {things}. {y} has {b} times as many. How many does {y} have?"),
    Template("/", "{b} friends share {a} {things} equally. How many does each friend get?"),
    Template("/", "{x} packs {a} {things} into bags of {b}. How many bags does {x} fill?"),
    Template("/", "{x} paid {a} dollars for {b} tickets. How many dollars did one ticket cost?"),
    Template("++", "{x} has {a} red, {b} green and {c} blue {things}. How many are there in all?"),
    Template("+-", "{x} had {a} {things}, got {b} more and then lost {c}. How many are left?"),
    Template("-+", "A bus had {a} riders. {b} got off and {c} got on. How many are on it now?"),
    Template("--", "{x} had {a} dollars, spent {b} on lunch and {c} on a game. How much is left?"),
    Template("*+", "{x} has {b} packs of {a} {things} and {c} loose ones. How many in total?"),
    Template("*-", "{x} bought {b} bags of {a} {things} and gave {c} away. How many are left?"),
)
TEST_ONLY_TEMPLATES = (
    Template("+", "A tree was {a} feet tall and then grew {b} feet. How many feet tall is it now?"),
    Template("+", "{b} birds flew off a roof and {a} stayed. How many birds were on the roof?"),
    Template("-", "It was {b} degrees at dawn and {a} at noon. By how many degrees did it warm?"),
    Template("-", "A book has {a} pages. {x} has read {b} of them. How many pages are unread?"),
    Template("*", "A hall has {b} rows, and each row has {a} chairs. How many chairs are there?"),
    Template("/", "A rope {a} metres long is cut into {b} equal parts. How long is each part?"),
    Template("+-", "A farm has {a} hens and {b} ducks. It sells {c} birds. How many birds remain?"),
    Template("*+", "{x} earns {a} dollars an hour for {b} hours and a {c} dollar tip. How much is that?"),  # noqa: E501
)
# fmt: on


def generate_problems(
    count: int, seed: int, for_test: bool, max_operations: int = 2
) -> list[Problem]:
    """Distinct problems. Test sets also draw on templates that training never sees."""
    allowed = TRAINING_TEMPLATES + TEST_ONLY_TEMPLATES if for_test else TRAINING_TEMPLATES
    templates = [template for template in allowed if len(template.operations) <= max_operations]
    random = random_stream("arithmetic", seed, for_test)
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        problem = _instantiate(templates[random.integers(len(templates))], random)
        problems.setdefault(problem.question, problem)
    return list(problems.values())


def _instantiate(template: Template, random: np.random.Generator) -> Problem:
    while True:
        numbers = _draw_numbers(template.operations, random)
        value, working = numbers[0], []
        for sign, number in zip(template.operations, numbers[1:], strict=False):
            result = _OPERATIONS[sign](value, number)
            working.append((f"{value} {sign} {number} = {result}.", result))
            value = result
        if all(result > 0 for _, result in working):
            break
    x, y = random.choice(NAMES, size=2, replace=False)
    a, b, c = numbers
    question = template.text.format(x=x, y=y, things=random.choice(THINGS), a=a, b=b, c=c)
    method = ", then ".join(_METHODS[sign] for sign in template.operations).capitalize()
    solution = f"{method}. {' '.join(line for line, _ in working)} The answer is {value}."
    return Problem(question, str(value), solution)


def _draw_numbers(operations: str, random: np.random.Generator) -> tuple[int, int, int]:
    def between(low: int, high: int) -> int:
        return int(random.integers(low, high + 1))

    # Small, so that the difficulty for a small model lies in the words rather than the digits.
    last = between(2, 9)
    if operations[0] == "*":
        return between(2, 10), between(2, 9), last
    if operations[0] == "/":
        divisor = between(2, 9)
        return divisor * between(2, 10), divisor, last
    return between(4, 20), between(2, 10), last
