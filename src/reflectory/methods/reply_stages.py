"""Cutting a reply, or a whole episode, into the stages that its own words mark."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pydantic import Field

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.settings import Settings


class Stage(Settings):
    """One of the `stages` of a reply."""

    mark: str = Field(pattern=r"\S")
    """The words with which it begins. Spaces in them do not count, but capitals do."""
    criteria: tuple[str, ...] = ()
    """What the judge looks for in it. Without any, its score is the problem's own grade."""


STAGES = (
    Stage(mark="Plan:", criteria=("covers the whole request", "says what a good answer needs")),
    Stage(mark="Research:", criteria=("carries out the plan", "gives grounds for what it finds")),
    Stage(mark="Review:", criteria=("checks the findings against the plan", "names any gaps")),
    Stage(mark="Answer:"),
)


@dataclass(frozen=True)
class Part:
    text: str  # with any observations within it
    tokens: int  # that are trained on
    is_whole: bool  # it has its mark, and was not cut off


def cut_at_marks(reply: Trajectory, stages: Sequence[Stage], chat: Chat) -> list[Part]:
    """Each mark is sought after the last that was found. What precedes them all joins the first."""
    own = reply.trained_positions
    pieces = ["".join(chat.piece(reply.tokens[position]).split()) for position in own]
    text, ends, place = "".join(pieces), [*accumulate(map(len, pieces))], 0
    found: dict[int, int] = {}  # by stage: the first of its trained tokens
    for number, stage in enumerate(stages):
        if (at := text.find(mark := "".join(stage.mark.split()), place)) >= 0:
            found[number], place = bisect_right(ends, at), at + len(mark)
    # A stage without its mark is empty, and stands where the next begins.
    numbers = range(1, len(stages) + 1)
    starts = [
        0,
        *(min((at for n, at in found.items() if n >= k), default=len(own)) for k in numbers),
    ]
    positions, is_cut_off = [*own, len(reply.tokens)], reply.ending is Ending.TRUNCATED
    return [
        Part(
            chat.decode(reply.tokens[positions[start] : positions[end]]),
            end - start,
            number in found and not (is_cut_off and end == len(own)),
        )
        for number, (start, end) in enumerate(pairwise(starts))
    ]
