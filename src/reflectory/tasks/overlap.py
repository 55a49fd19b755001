"""Finding near-duplicates of test problems."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

from reflectory.tasks.problems import Problem

SHARED = 0.7
SHORT = 12  # pairs. In a question with fewer, one other word makes it another question.

Pair = tuple[str, str]

_TOKEN = re.compile(r"[a-z]+|\d+|[-+*/^=<>]|[^\W\d_]")
_MATHS = re.compile(r"([-+*/^=<>\d](?:(?<=\d)\d*)?)")
_BLANKED = {code: chr(code) if _TOKEN.match(chr(code)) else " " for code in range(128)}


def _tokens(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace(",", "")
    if text.isascii():  # the same tokens in half the time
        return " ".join(_MATHS.split(text)).translate(_BLANKED).split()
    return _TOKEN.findall(text)


@dataclass(frozen=True, eq=False)
class _Guarded:
    problem: Problem
    pairs: frozenset[Pair]  # of neighbouring tokens
    telling: frozenset[Pair]  # those that are not its benchmark's standard wording
    numbers: Counter[str]

    @cached_property
    def needed(self) -> int:
        return (
            len(self.telling)
            if len(self.telling) < SHORT
            else math.ceil(SHARED * len(self.telling))
        )

    def is_in(self, tokens: list[str], pairs: set[Pair]) -> bool:
        if len(self.telling & pairs) < self.needed:
            return False
        numbers = Counter(filter(str.isdecimal, tokens))
        if len(self.telling) >= SHORT:
            return self.numbers <= numbers
        # "What is 1 + 2" is within "What is 1 + 2 + 3", and is another question.
        whole = f" {re.escape(' '.join(_tokens(self.problem.question)))}(?: (?![-+*/^=<>\\d])|$)"
        if len(self.pairs) >= 3 and re.search(whole, f" {' '.join(tokens)}"):
            return True
        alike = len(self.pairs & pairs) >= SHARED * min(len(self.pairs), len(pairs))
        return alike and self.numbers == numbers


class TestProblems:
    """A near-duplicate has most of a test question's wording, and all of its numbers.

    Wording that many questions of a benchmark share, an instruction or a template, does not count.
    """

    __test__ = False

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.by_id: dict[str, Problem] = {}
        self.index: dict[Pair, list[_Guarded]] = defaultdict(list)
        self.add(problems)

    def add(self, problems: Iterable[Problem]) -> None:
        benchmarks = defaultdict(list)
        for problem in problems:
            # Worlds of different seeds differ, however alike their first messages are.
            if self.by_id.setdefault(problem.id, problem) is problem and problem.seed is None:
                benchmarks[problem.source].append(problem)
        for benchmark in benchmarks.values():
            self._index(benchmark)

    def _index(self, benchmark: list[Problem]) -> None:
        uses = Counter(pair for p in benchmark for pair in set(pairwise(_tokens(p.question))))
        for problem in benchmark:
            pairs = frozenset(pairwise(tokens := _tokens(problem.question)))
            telling = (
                frozenset(p for p in pairs if uses[p] <= max(3, len(benchmark) // 50)) or pairs
            )
            own = {token for pair in telling for token in pair} if len(telling) >= SHORT else tokens
            numbers = Counter(token for token in tokens if token.isdecimal() and token in own)
            guarded = _Guarded(problem, pairs, telling, numbers)
            # Whatever has enough of its pairs must have two of these, and few others do.
            rarest = sorted(telling, key=lambda pair: (uses[pair], pair))
            for pair in rarest[: len(telling) - guarded.needed + 2] * (1 + (len(telling) == 1)):
                self.index[pair].append(guarded)

    def near(self, text: str) -> Problem | None:
        """A test problem that this text holds, perhaps reworded."""
        tokens = _tokens(text)
        hits = [*chain.from_iterable(filter(None, map(self.index.get, pairwise(tokens))))]
        if len(set(hits)) == len(hits):
            return None
        pairs, likely = set(pairwise(tokens)), (g for g, n in Counter(hits).items() if n > 1)
        found = [guarded.problem for guarded in likely if guarded.is_in(tokens, pairs)]
        return min(found, key=lambda problem: problem.id, default=None)

    def objection(self, question_id: str, question: str) -> tuple[str, Problem] | None:
        """Why this question may not be trained on, and the test problem at stake."""
        if same := self.by_id.get(question_id):
            return "in_test_set", same
        near = self.near(question)
        return ("near_test_problem", near) if near else None
