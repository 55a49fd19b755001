"""MIRROR: reflecting before an action, and after a failed attempt (arXiv:2505.20670).

    a = a drafted action, redrafted while its own score is low    `Mirror.action`
    s = the model's score of a, from 1 to 10                      `score_in`
    after a visible failure, start again with a lesson from it    `Mirror.solve`

Only the best draft reaches the environment. A failure is visible if the episode was left
unfinished, or its last action was refused.
"""

import re
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from reflectory.methods.solver import Episode, Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders

_SCORE = re.compile(r"(?:^|\bscore\b\D{0,12}?)\W*(10|\d)(?:\.\d)?\W*(?:(?:out of )?10\W*)?$", re.I)


class Mirror(Strategy):
    """MIRROR scores each action before it is carried out, and retries a failed episode."""

    paper: ClassVar[str] = "arXiv:2505.20670"
    plays_episodes: ClassVar[bool] = True
    needs_episodes: ClassVar[bool] = True

    name: str = "mirror"
    episodes: PositiveInt = 5
    """The most attempts at the whole episode."""
    redrafts: NonNegativeInt = 2
    """The most times that one action is drafted again."""
    pass_mark: int = Field(default=7, ge=2, le=10)
    """The lowest score, from 1 to 10, at which a draft is carried out at once."""
    score_prompt: Annotated[str, with_placeholders("question", "steps", "action")] = (
        "{question}\n\nThe steps so far:\n{steps}\n\nA possible next step:\n{action}\n\n"
        'Say briefly how good that step is. End on a line "Score: N", with N from 1 to 10.'
    )
    """The prompt that asks for a score, with `{question}`, `{steps}` and `{action}`."""
    lesson_prompt: Annotated[str, with_placeholders("question", "steps")] = (
        "{question}\n\nAn attempt that failed:\n{steps}\n\nSay briefly what to do differently."
    )
    """The prompt that asks for a lesson from a failure, with `{question}` and `{steps}`."""
    prompt: Annotated[str, with_placeholders("question", "notes")] = (
        "{question}\n\nBear this in mind:\n{notes}"
    )
    """The first message, if there are lessons or rejected drafts. It has `{question}` and
    `{notes}`."""

    @property
    def most_calls(self) -> int:
        return self.episodes * (2 * (self.redrafts + 1) + 1)

    async def solve(self, solver: Solver) -> None:
        lessons: list[str] = []
        while True:
            episode = solver.begin()
            while not episode.is_over:
                episode.act(await self.action(solver, episode, lessons))
            solver.keep(episode.end())
            if not episode.has_failed or len(lessons) + 1 == self.episodes:
                return
            lesson = await solver.ask("lesson", self.lesson_prompt, steps=episode.transcript)
            lessons.append(lesson.text)

    async def action(self, solver: Solver, episode: Episode, lessons: list[str]) -> Written:
        notes, scored = [*lessons], dict[Written, int]()
        for _ in range(self.redrafts + 1):
            wording = self.prompt if notes else "{question}"
            draft = await episode.propose("action", wording, notes="\n".join(notes))
            if draft.truncated or draft.text in (earlier.text for earlier in scored):
                break
            texts = {"steps": episode.transcript or "None.", "action": draft.text}
            review = await solver.ask("score", self.score_prompt, **texts)
            if (score := score_in(review)) is None:
                solver.discard(review)
            if score is None or score >= self.pass_mark:
                return draft
            scored[draft] = score
            notes.append(f"A poor choice for step {episode.turns + 1}: {draft.text}\n{review.text}")
        return max(scored, key=scored.__getitem__, default=draft)


def score_in(review: Written) -> int | None:
    """From its last line, where that gives a score or is only a number."""
    found = _SCORE.search(review.text.rpartition("\n")[2])
    return int(found[1]) if found and not review.truncated else None
