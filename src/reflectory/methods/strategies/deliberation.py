"""Synthetic deliberation: several viewpoints, apart and then together (arXiv:2501.02348).

    v_i = a reply from viewpoint i, which sees no other            `Deliberation.solve`
    v_i = a reply from it again, with all the last ones in view    `Deliberation.solve`
    y   = a chair's reply, with all the last ones in view          `Deliberation.solve`

One model takes every part. The second line is repeated for each of the `rounds`.
"""

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders


class Deliberation(Strategy):
    """Voices with different viewpoints reply apart, read each other, and a chair combines them."""

    paper: ClassVar[str] = "arXiv:2501.02348"

    name: str = "deliberation"
    viewpoints: tuple[str, ...] = Field(
        default=(
            "a careful expert",
            "a sceptic who looks for traps",
            "a practical person who wants the simplest way",
        ),
        min_length=2,
    )
    """Who each voice is. Choose viewpoints that suit your task."""
    rounds: NonNegativeInt = 1
    """The number of rounds in which the voices read each other."""
    opening_prompt: Annotated[str, with_placeholders("question", "viewpoint")] = (
        "{question}\n\nReply as {viewpoint} would."
    )
    """The prompt for a voice's first reply, with `{question}` and `{viewpoint}`."""
    exchange_prompt: Annotated[str, with_placeholders("question", "viewpoint", "views")] = (
        "{question}\n\n{views}\n\nWeigh those views, and reply again as {viewpoint} would."
    )
    """The prompt for its later replies, which also has `{views}`."""
    chair_prompt: Annotated[str, with_placeholders("question", "views")] = (
        "{question}\n\n{views}\n\nTake what is sound in those views, and reply to the request in "
        "full. Do not mention the views."
    )
    """The chair's prompt, with `{question}` and `{views}`."""

    @property
    def most_calls(self) -> int:
        return len(self.viewpoints) * (self.rounds + 1) + 1

    async def solve(self, solver: Solver) -> None:
        voices = [{"viewpoint": viewpoint} for viewpoint in self.viewpoints]
        views = await solver.ask_each("view", self.opening_prompt, voices)
        solver.keep(views[0], after=views[0])
        for _ in range(self.rounds):
            shown = [voice | {"views": self._listed(views)} for voice in voices]
            views = await solver.ask_each("exchange", self.exchange_prompt, shown)
        reply = await solver.ask("chair", self.chair_prompt, views=self._listed(views))
        solver.keep_if_whole(reply)

    def _listed(self, views: list[Written]) -> str:
        pairs = zip(self.viewpoints, views, strict=True)
        return "\n\n".join(f"The view of {viewpoint}:\n{view.text}" for viewpoint, view in pairs)
