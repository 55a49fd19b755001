"""Reflection in reflection: a coach who only asks questions (arXiv:2601.14798).

    c = the coach's questions on the draft, or its signal to stop  `SelfRefine.critiques`
    y = a rewrite that answers them                                `SelfRefine.solve`

The coach never corrects the draft itself, and the dialogue lasts until it is satisfied.
"""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from reflectory.methods.strategies.self_refine import Rewrite, SelfRefine


class Socratic(SelfRefine):
    """A coach questions the draft without correcting it, until it has no more questions."""

    paper: ClassVar[str] = "arXiv:2601.14798"

    name: str = "socratic"
    rounds: PositiveInt = 10
    angles: tuple[str, ...] = (
        "You coach the writer of this reply. Correct nothing. Ask one or two questions that would "
        "lead them to a clearer, deeper and more relevant reply.",
    )
    stop: Annotated[str, Field(pattern=r"\w")] | None = "No questions"
    rewrite_prompt: Rewrite = (
        "{question}\n\nA first reply:\n{draft}\n\nA coach asks:\n{critiques}\n\n"
        "Think about those questions, and reply to the request again in full. Do not mention the "
        "first reply or the coach."
    )
