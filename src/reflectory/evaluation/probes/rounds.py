"""Measuring in rounds, so that a check can stop once it can tell or has spent its share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from reflectory.engine.chat.context_length import UNLIMITED
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import FLOPS, SPENT
from reflectory.engine.trajectory import POLICY, Request
from reflectory.seeding import random_stream
from reflectory.tasks.problems import P

FIRST_ROUND, LARGEST_ROUND, MOST_PROBLEMS = 4, 64, 512

Item = TypeVar("Item")


@dataclass(frozen=True)
class Allowance:
    flops: float = math.inf
    fewest: int = 0  # problems, whatever they cost
    most: int = MOST_PROBLEMS
    guess: float = 0  # at the FLOP of one problem, until a round has shown it

    def rounds(self, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        """Each is as large as those before it together, if their cost says that it can be paid."""
        began, done = SPENT[FLOPS], 0
        while True:
            spent = SPENT[FLOPS] - began
            each = spent / done if done else self.guess
            affordable = (self.flops - spent) / max(each, 1)
            wanted = max(min(max(done, FIRST_ROUND), affordable), self.fewest - done)
            size = int(min(wanted, LARGEST_ROUND, min(len(items), self.most) - done))
            if size < 1:
                return
            yield items[done : done + size]
            done += size

    def may_stop(self, done: int) -> bool:
        return done >= self.fewest


def shuffled(problems: Sequence[P], *seed: int | str) -> list[P]:
    """Each once, since a problem that was drawn twice would count as two in the intervals."""
    distinct = [*{problem.id: problem for problem in problems}.values()]
    return [distinct[place] for place in random_stream("probe", *seed).permutation(len(distinct))]


def prompt_tokens(model: LanguageModel, request: Request) -> int:
    messages, tools = request.messages_for(POLICY), request.problem.tools
    return len(model.chat.encode_messages(messages, UNLIMITED, tools=tools))
