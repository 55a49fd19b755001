"""Re-TRAC: starting afresh from a summary of the last attempt (arXiv:2602.02486).

    e = a whole attempt, from the question and the state alone   `ReTrac.solve`
    state = the model's summary of e and of the earlier state    `ReTrac.solve`

These two lines make a round, and the first has no state. The last finished attempt is the reply.
"""

from typing import Annotated, ClassVar

from pydantic import PositiveInt

from reflectory.methods.solver import Solver
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders


class ReTrac(Strategy):
    """Re-TRAC compresses each attempt into a state, and starts the next from that state alone."""

    paper: ClassVar[str] = "arXiv:2602.02486"
    plays_episodes: ClassVar[bool] = True

    name: str = "re_trac"
    rounds: PositiveInt = 8
    """The number of attempts. With 1, this is the plain test."""
    state_prompt: Annotated[str, with_placeholders("question", "state", "attempt")] = (
        "{question}\n\nNotes from before:\n{state}\n\nThe latest attempt:\n{attempt}\n\n"
        "Write notes for someone who will start again. Give the best answer so far or none, the "
        "facts that were found with their sources, what follows from them, the sources that were "
        "checked, and what is still uncertain."
    )
    """The prompt that asks for the state, with `{question}`, `{attempt}` and the last `{state}`."""
    prompt: Annotated[str, with_placeholders("question", "state")] = (
        "{question}\n\nNotes from earlier attempts, which may be wrong:\n{state}"
    )
    """The prompt of each later attempt, with `{question}` and `{state}`."""

    @property
    def most_calls(self) -> int:
        return 2 * self.rounds - 1

    async def solve(self, solver: Solver) -> None:
        attempt, state = solver.keep(await solver.play("attempt")), "None."
        for _ in range(self.rounds - 1):
            notes = await solver.ask("state", self.state_prompt, state=state, attempt=attempt.text)
            if not (state := notes.text):
                solver.discard(notes)
                return
            if (attempt := await solver.play("attempt", self.prompt, state=state)).is_whole:
                solver.keep(attempt)
