"""Reflection-Driven Control: revising a risky draft from earlier repairs (arXiv:2512.21354).

    g = the model's yes or no on whether its draft has a fault  `GuardedRevision.solve`
    M = the top_k texts of the memory for the problem, by BM25  `GuardedRevision.recalled`
    y = a rewrite with M in view, if g is yes                   `GuardedRevision.solve`

The memory holds guidelines, and repairs that were mined from training problems. A test adds nothing
to it.
"""

from functools import lru_cache
from typing import Annotated, ClassVar, Self

from pydantic import PositiveInt

from reflectory.errors import ReflectoryError
from reflectory.methods.solver import Solver
from reflectory.methods.strategy import Preparation, Strategy
from reflectory.mining.pairs import read_pairs
from reflectory.settings import Names
from reflectory.tasks.bm25 import Index
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.prompts import with_placeholders

_index = lru_cache(maxsize=1)(Index)


class GuardedRevision(Strategy):
    """The model checks its draft, and rewrites a faulty one with similar repairs in view."""

    paper: ClassVar[str] = "arXiv:2512.21354"

    name: str = "guarded_revision"
    pairs: Annotated[str | None, Names("pairs")] = None
    """The entry of `mined`, of kind `pairs` or `hinted_pairs`, whose pairs join the memory as
    repairs."""
    memory: tuple[str, ...] = ()
    """Guidelines or repairs of your own, each as a text."""
    top_k: PositiveInt = 3
    """The most texts of the memory that are shown with a faulty draft."""
    gate_prompt: Annotated[str, with_placeholders("question", "draft")] = (
        "{question}\n\nA reply to review:\n{draft}\n\n"
        "Does this reply have a mistake, or carry a risk? End on one word: yes or no."
    )
    """The prompt that asks whether the draft has a fault, with `{question}` and `{draft}`. Yes
    means that it has."""
    rewrite_prompt: Annotated[str, with_placeholders("question", "draft", "memory")] = (
        "{memory}{question}\n\nA first reply, which has a fault:\n{draft}\n\n"
        "Reply to the request again in full, without that fault. Do not mention the first reply."
    )
    """The prompt that asks for a rewrite, with `{question}`, `{draft}` and `{memory}`. Each text
    of the memory ends on an empty line."""

    def prepared(self, given: Preparation) -> Self:
        if not self.pairs:
            return self
        known = {problem.id for problem in given.problems}
        repairs = [
            f"An earlier request: {pair.question}\nFaulty: {visible_reply(pair.rejected or '')}\n"
            f"Repaired: {visible_reply(pair.solution or '')}"
            for pair in {p.id: p for p in read_pairs(given.resources.folder(self.pairs))}.values()
            if pair.id in known
        ]
        if not repairs:
            raise ReflectoryError(f"'{self.pairs}' has no pair from this arm's training problems.")
        return self.model_copy(update={"pairs": None, "memory": (*self.memory, *repairs)})

    @property
    def most_calls(self) -> int:
        return 3

    async def solve(self, solver: Solver) -> None:
        draft = solver.keep(await solver.ask("draft")).text
        gate = await solver.ask("gate", self.gate_prompt, draft=draft)
        if gate.verdict is None:
            solver.discard(gate)
        elif gate.verdict:
            texts = {"draft": draft, "memory": self.recalled(f"{solver.question}\n{draft}")}
            solver.keep_if_whole(await solver.ask("rewrite", self.rewrite_prompt, **texts))

    def recalled(self, query: str) -> str:
        places = _index(self.memory).best(query, self.top_k) if self.memory else []
        return "".join(f"{self.memory[place]}\n\n" for place in places)
