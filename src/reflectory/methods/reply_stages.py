"""Cutting a reply, or a whole episode, into the stages that its own words mark."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from pydantic import Field

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.reply_format import END_THINK
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.settings import Settings
from reflectory.tasks.grading.final_answer import visible_reply


class Stage(Settings):
    """One of the `stages` of a reply."""

    mark: str = Field(pattern=r"\S")
    """The words with which it begins. Capitals count, and a mark in thinking does not. A heading
    needs no colon."""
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
    """What precedes every mark, such as thinking, is credited with the first stage."""
    own, found = reply.trained_positions, _first_tokens(reply, stages, chat)
    # A stage without its mark is empty, and stands where the next begins.
    numbers = range(1, len(stages) + 1)
    ends = [min((at for n, at in found.items() if n >= k), default=len(own)) for k in numbers]
    positions, is_cut_off = [*own, len(reply.tokens)], reply.ending is Ending.TRUNCATED
    return [
        Part(
            chat.decode(reply.tokens[positions[found.get(number, end)] : positions[end]]),
            end - start,
            number in found and not (is_cut_off and end == len(own)),
        )
        for number, (start, end) in enumerate(pairwise([0, *ends]))
    ]


def _first_tokens(reply: Trajectory, stages: Sequence[Stage], chat: Chat) -> dict[int, int]:
    """By stage, among the trained tokens. Each mark is sought after the last that was found."""
    pieces: list[str] = []
    for _, turn in groupby(reply.trained_positions, key=reply.turns.__getitem__):
        pieces += _visible_pieces([reply.tokens[position] for position in turn], chat)
    text, ends, place = "".join(pieces), [*accumulate(map(len, pieces))], 0
    found = {}
    for number, stage in enumerate(stages):
        mark, name = (_in_markdown(one) for one in (stage.mark, stage.mark.removesuffix(":")))
        # A plan may well name the later stages, so a mark that begins a line comes first.
        forms = rf"^[#*_>-]*({mark}|(?<=[#*_]){name}(?=[*_]*$))", f"({mark})"
        patterns = (re.compile(form, re.MULTILINE) for form in forms)
        if match := next(filter(None, (p.search(text, place) for p in patterns)), None):
            found[number], place = bisect_right(ends, match.start(1)), match.end()
    return found


def _in_markdown(mark: str) -> str:
    """A pattern without spaces, which "**Plan**:" fits as well as "Plan:" does."""
    return "[*_]*".join(map(re.escape, "".join(mark.split())))


def _visible_pieces(turn: list[int], chat: Chat) -> list[str]:
    """Each token's text without spaces, which a lone token may lose. Thinking has no text."""
    pieces = [re.sub(r"[^\S\n]", "", chat.piece(token)) for token in turn]
    thought, closes, _ = "".join(pieces).rpartition(END_THINK)
    hidden = bisect_left([*accumulate(map(len, pieces))], len(thought + closes)) + bool(closes)
    hidden = hidden if visible_reply(chat.text_of_reply(turn)).strip() else len(turn)
    return ["\n" if n < hidden else piece for n, piece in enumerate(pieces)]
