"""Self-Contrast: reflecting only on where solutions differ (arXiv:2401.02009).

    y_i = a solution in each of the ways that the model proposes  `SelfContrast.solutions`
    S   = the three y_i that are least alike                      `least_alike`
    y   = a rewrite against a checklist of their differences      `SelfContrast.solve`

Each pair in S is compared in a call of its own. If all the solutions agree, the first is the reply.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from math import comb
from typing import Annotated, ClassVar

from pydantic import Field

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.grading.words import f1
from reflectory.tasks.prompts import with_placeholders

_ITEM = re.compile(r"^(?:\*\*)?(?:\d+[.)]|[-*•])\s+(.+)", re.MULTILINE)


class SelfContrast(Strategy):
    """Self-Contrast solves a problem in several ways, and checks the points where they differ."""

    paper: ClassVar[str] = "arXiv:2401.02009"

    name: str = "self_contrast"
    approaches: int = Field(default=9, ge=2)
    """The most ways of solving the problem that are tried."""
    contrasted: int = Field(default=3, ge=2)
    """The most solutions that are compared with each other."""
    approaches_prompt: Annotated[str, with_placeholders("question")] = (
        "{question}\n\nDo not reply to this yet. Write a numbered list of 2 to {most} different "
        "ways to go about it, with one short line for each."
    )
    """The prompt that asks for the ways, as a list. It must contain `{question}`, and may contain
    `{most}`."""
    solve_prompt: Annotated[str, with_placeholders("question", "approach")] = (
        "{question}\n\nGo about it in this way: {approach}"
    )
    """The prompt that asks for a solution, with `{question}` and `{approach}`."""
    compare_prompt: Annotated[str, with_placeholders("question", "solutions")] = (
        "{question}\n\n{solutions}\n\nWhere do these two solutions differ, and why?"
    )
    """The prompt that compares two solutions, with `{question}` and `{solutions}`."""
    checklist_prompt: Annotated[str, with_placeholders("question", "differences")] = (
        "{question}\n\nHow some solutions differ:\n{differences}\n\n"
        "Write a short list of the points that must be checked to settle this."
    )
    """The prompt that asks for the checklist, with `{question}` and `{differences}`."""
    rewrite_prompt: Annotated[str, with_placeholders("question", "solutions", "checklist")] = (
        "{question}\n\n{solutions}\n\nPoints to check:\n{checklist}\n\n"
        "Check those points, and reply to the request in full. Do not mention the solutions."
    )
    """The prompt that asks for the reply, with `{question}`, `{solutions}` and `{checklist}`."""

    @property
    def most_calls(self) -> int:
        return self.approaches + comb(self.contrasted, 2) + 3

    async def solve(self, solver: Solver) -> None:
        solutions = await self.solutions(solver)
        solver.keep(solutions[0], after=solutions[0])
        if groups := solver.by_answer(solutions):
            solver.keep(groups[0][0])  # the first may have been cut off
        if len(groups) < 2:
            return
        chosen = least_alike(groups, self.contrasted)
        pairs = [{"solutions": _listed(pair)} for pair in combinations(chosen, 2)]
        comparisons = await solver.ask_each("comparison", self.compare_prompt, pairs)
        differences = "\n\n".join(one.text for one in comparisons)
        checklist = await solver.ask("checklist", self.checklist_prompt, differences=differences)
        texts = {"solutions": _listed(chosen), "checklist": checklist.text}
        solver.keep_if_whole(await solver.ask("rewrite", self.rewrite_prompt, **texts))

    async def solutions(self, solver: Solver) -> list[Written]:
        """If the model lists fewer than two ways, its plain reply is the only one."""
        listed = await solver.ask("approaches", self.approaches_prompt, most=str(self.approaches))
        text = listed.text.rpartition("\n")[0] if listed.truncated else listed.text
        if len(ways := [*dict.fromkeys(_ITEM.findall(text))][: self.approaches]) < 2:
            solver.discard(listed)
            return [await solver.ask("draft")]
        return await solver.ask_each("solution", self.solve_prompt, [{"approach": w} for w in ways])


def least_alike(groups: Sequence[Sequence[Written]], count: int) -> list[Written]:
    """One for each answer, commonest first, and then those that share fewest words with these."""
    chosen = [group[0] for group in sorted(groups, key=len, reverse=True)[:count]]
    others = [one for group in groups for one in group[1:]]
    while others and len(chosen) < count:
        chosen.append(min(others, key=lambda one: max(f1(one.text, c.text) for c in chosen)))
        others.remove(chosen[-1])
    return chosen


def _listed(solutions: Sequence[Written]) -> str:
    return "\n\n".join(f"Solution {n}:\n{one.text}" for n, one in enumerate(solutions, 1))
