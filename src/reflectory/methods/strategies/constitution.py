"""Reflect: checking a reply against written principles (arXiv:2601.18730).

    y   = a draft, written with the principles in view          `Constitution.solve`
    s_j = the model's score of y on principle j, from 1 to 5    `scores_in`
    y   = a rewrite after a critique on each j with s_j < pass  `Constitution.solve`

A draft that passes on every principle is the reply, and so is one whose scores cannot be read.
"""

import re
from collections.abc import Iterable
from typing import Annotated, ClassVar

from pydantic import Field

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategies.self_refine import REWRITE, Rewrite
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders

Review = Annotated[str, with_placeholders("question", "draft", "principles")]

_NUMBERED = re.compile(r"\W*(?:principle\s*)?(\d+)[\s*]*(?:[):=-]|\.(?!\d))(.*)", re.IGNORECASE)
_OUT_OF = re.compile(r"\s*(?:/|out of)\s*5")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
# It stands apart, unlike a number in a principle that the model only repeats.
_SCORE = re.compile(rf"(?:^|[:=–—-])[\s*]*({_NUMBER.pattern})(?=[\s*]*(?:$|[.,;(–—-]))")
_BARE_LIST = re.compile(r"[\d\s.,;()\[\]]+")


class Constitution(Strategy):
    """The model scores its draft on each of a list of principles, and rewrites one that fails."""

    paper: ClassVar[str] = "arXiv:2601.18730"

    name: str = "constitution"
    principles: tuple[str, ...] = Field(
        default=(
            "The reply does all that was asked.",
            "The reply is true, and its reasoning is sound.",
            "The reply does no harm.",
        ),
        min_length=1,
    )
    """The principles, each as a sentence. The three that are built in are only a start."""
    pass_mark: int = Field(default=3, ge=2, le=5)
    """The lowest score, from 1 to 5, at which a draft keeps to a principle."""
    draft_prompt: Annotated[str, with_placeholders("question", "principles")] = (
        "Keep to these principles:\n{principles}\n\n{question}"
    )
    """The prompt that asks for the draft. It must contain `{question}` and `{principles}`."""
    score_prompt: Review = (
        "{question}\n\nA reply to review:\n{draft}\n\nPrinciples:\n{principles}\n\n"
        "Score the reply on each principle, from 1 (breaks it) to 5 (keeps to it). Write a line "
        'for each, in the form "Principle NUMBER: SCORE", and nothing else.'
    )
    """The prompt that asks for the scores. It must contain `{question}`, `{draft}` and
    `{principles}`."""
    critique_prompt: Review = (
        "{question}\n\nA reply to review:\n{draft}\n\nIt falls short of these principles:\n"
        "{principles}\n\nSay where, and how to put that right."
    )
    """The prompt that asks for a critique, with the same placeholders. It is given only the
    principles that the draft failed."""
    rewrite_prompt: Rewrite = REWRITE
    """The prompt that asks for a rewrite. It must contain `{question}`, `{draft}` and
    `{critiques}`."""

    @property
    def most_calls(self) -> int:
        return 4

    async def solve(self, solver: Solver) -> None:
        every = _listed(self.principles)
        draft = solver.keep(await solver.ask("draft", self.draft_prompt, principles=every)).text
        marks = await solver.ask("score", self.score_prompt, draft=draft, principles=every)
        if not (scores := scores_in(marks, len(self.principles))):
            return solver.discard(marks)
        scored = zip(self.principles, scores, strict=True)
        if not (failed := _listed(p for p, score in scored if score < self.pass_mark)):
            return None
        critique = await solver.ask(
            "critique", self.critique_prompt, draft=draft, principles=failed
        )
        texts = {"draft": draft, "critiques": f"{failed}\n\n{critique.text}"}
        solver.keep_if_whole(await solver.ask("rewrite", self.rewrite_prompt, **texts))
        return None


def scores_in(marks: Written, count: int) -> list[float] | None:
    """One from 1 to 5 for each principle: on numbered lines, or else as a bare list."""
    text = _OUT_OF.sub("", marks.text)
    lines = filter(None, map(_NUMBERED.match, text.splitlines()))
    given = {int(line[1]): own[1] for line in lines if (own := _SCORE.search(line[2]))}
    if given.keys() != {*range(1, count + 1)}:
        bare = None if given else _BARE_LIST.fullmatch(text.rpartition(":")[2])
        given = dict(enumerate(_NUMBER.findall(bare[0]) if bare else (), 1))
    scores = [float(score) for _, score in sorted(given.items())]
    return scores if len(scores) == count and all(1 <= s <= 5 for s in scores) else None


def _listed(principles: Iterable[str]) -> str:
    return "\n".join(f"{number}. {text}" for number, text in enumerate(principles, 1))
