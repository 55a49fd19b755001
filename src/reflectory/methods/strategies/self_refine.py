"""Self-Refine: a model revises its reply on its own feedback (arXiv:2303.17651).

    y = a draft                                               `SelfRefine.solve`
    c = a critique of y from each angle                       `SelfRefine.critiques`
    y = a rewrite of y in view of c, until c says to stop     `SelfRefine.solve`

One model writes all of these. A rewrite that is cut off leaves the last draft standing.
"""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders

REWRITE = (
    "{question}\n\nA first reply:\n{draft}\n\nRemarks on it:\n{critiques}\n\n"
    "Reply to the request again in full, and use the remarks where they are right. Do not mention "
    "the first reply or the remarks."
)
Rewrite = Annotated[str, with_placeholders("question", "draft", "critiques")]


class SelfRefine(Strategy):
    """Self-Refine drafts a reply, criticises it and rewrites it, until it finds no fault."""

    paper: ClassVar[str] = "arXiv:2303.17651"

    name: str = "self_refine"
    rounds: PositiveInt = 4
    """The most times that the reply is criticised and rewritten."""
    angles: tuple[str, ...] = ("Say what is wrong with this reply, and how to put it right.",)
    """What the critic is asked. Each angle gets a call of its own, which sees none of the
    others."""
    stop: Annotated[str, Field(pattern=r"\w")] | None = "No faults"
    """The words with which the critic ends the rounds, if it gives them from every angle. With
    null, all the rounds are run."""
    critique_prompt: Annotated[str, with_placeholders("question", "draft", "angle")] = (
        "{question}\n\nA reply to review:\n{draft}\n\n{angle}"
    )
    """The prompt that asks for a critique. It must contain `{question}`, `{draft}` and
    `{angle}`."""
    rewrite_prompt: Rewrite = REWRITE
    """The prompt that asks for a rewrite. It must contain `{question}`, `{draft}` and
    `{critiques}`."""

    @property
    def most_calls(self) -> int:
        return 1 + self.rounds * (len(self.angles) + 1)

    async def solve(self, solver: Solver) -> None:
        draft = solver.keep(await solver.ask("draft"))
        if not draft.text:  # it was cut off while thinking
            solver.discard(draft)
            return
        for _ in range(self.rounds):
            if not (critiques := await self.critiques(solver, draft)):
                return
            texts = {"draft": draft.text, "critiques": "\n\n".join(critiques)}
            rewrite = await solver.ask("rewrite", self.rewrite_prompt, **texts)
            # From the same draft, a greedy model would only repeat this round.
            if not solver.keep_if_whole(rewrite) or (self.stop and rewrite.text == draft.text):
                return
            draft = rewrite

    async def critiques(self, solver: Solver, draft: Written) -> list[str]:
        """Those that find a fault. One that was cut off still says something."""
        offer = f' If you find nothing, write only "{self.stop}".' if self.stop else ""
        asked = [{"draft": draft.text, "angle": angle + offer} for angle in self.angles]
        written = await solver.ask_each("critique", self.critique_prompt, asked)
        for empty in (one for one in written if not one.text):
            solver.discard(empty)
        return [c.text for c in written if c.text and not (self.stop and c.signals(self.stop))]
