"""Imagine-then-Plan at test time: looking some turns ahead before each action (arXiv:2601.08955).

    k      = the depth that the model chooses for this turn             `Lookahead.play`
    future = k actions, each answered by the model as the environment   `Lookahead.imagined`
    act with that future in view                                        `Lookahead.play`

k is at most `most_depth`. One model writes the imagined actions, their outcomes and the real one.
"""

import re
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.methods.world_model import WorldWording
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.turns import as_seen
from reflectory.tasks.model_calls import DEPTH
from reflectory.tasks.prompts import with_placeholders


class LookingAhead(WorldWording):
    most_depth: int = Field(default=5, ge=1, le=9)
    """The most turns that are imagined before an action."""
    depth_prompt: Annotated[str, with_placeholders("question", "history")] = (
        "{question}\n\nSo far:\n{history}\n\n"
        "How many turns do you want to imagine before you act? Reply with one digit."
    )
    """The prompt that asks for a depth, with `{question}` and `{history}`."""
    future_prompt: Annotated[str, with_placeholders("question", "future")] = (
        "{question}\n\nThis is how you imagine the next turns:\n{future}"
    )
    """The episode's first message when an action is chosen, with `{question}` and `{future}`."""


class Lookahead(LookingAhead, Strategy):
    """The agent imagines as many turns as it chooses, and acts with them in view."""

    paper: ClassVar[str] = "arXiv:2601.08955"
    plays_episodes: ClassVar[bool] = True
    needs_episodes: ClassVar[bool] = True

    name: str = "lookahead"

    @property
    def most_calls(self) -> int:
        return 2 + 2 * self.most_depth

    async def solve(self, solver: Solver) -> None:
        await self.play(solver)

    async def play(self, solver: Solver) -> list[tuple[int, Written, Written]]:
        """How many turns it imagined at each one, with the calls that chose it and the action."""
        episode, turns = solver.begin(), []
        while not episode.is_over:
            chosen = await solver.ask(DEPTH, self.depth_prompt, history=episode.transcript)
            if not (digit := re.match(r"\W*(\d)(?!\d)", chosen.text)):
                solver.discard(chosen)
            depth = min(int(digit[1]), self.most_depth) if digit else 0
            if future := await self.imagined(solver, episode.dialogue, depth):
                action = await episode.propose(
                    "action", self.future_prompt, future=transcript(future)
                )
            else:
                action = await episode.propose("action")
            episode.act(action)
            turns.append((len(future) // 2, chosen, action))
        solver.keep(episode.end())
        return turns

    async def imagined(self, solver: Solver, past: Sequence[str], depth: int) -> list[str]:
        """Actions and outcomes in turn. It stops early at an end, or where a call is cut off."""
        future: list[str] = []
        while len(future) < 2 * depth:
            action = await solver.imagine("imagined", (*past, *future))
            if not action.is_whole:
                break
            texts = {"history": transcript(as_seen([*past, *future])), "action": action.text}
            outcome = await solver.predict("prediction", self.world_prompt, examples="", **texts)
            if outcome.truncated or not (read := self.read(outcome.text)):
                solver.discard(outcome)
                break
            future += [action.text, outcome.text]
            if read.done:
                break
        return future
