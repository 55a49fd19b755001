"""Multi-Agent Debate: two speakers argue before a moderator (arXiv:2305.19118).

    a, b = an answer, and an opponent's rival answer                    `Debate.solve`
    after each round, the moderator gives the reply or lets them go on  `Debate.solve`
    if the rounds run out, a judge lists the candidates and picks one   `Debate.judge`

One model takes every part. The judge reads only the two opening statements.
"""

import re
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders

OnTheDebate = Annotated[str, with_placeholders("question", "debate")]
_IN_FULL = "reply to the request in full, without mentioning the debate"
VERDICT_WORDS = 5  # as in "I think that Speaker 1 is right"


class Debate(Strategy):
    """Two speakers argue for different answers, until a moderator can give the reply."""

    paper: ClassVar[str] = "arXiv:2305.19118"

    name: str = "debate"
    rounds: PositiveInt = 3
    """The most rounds. In each, both speakers speak and the moderator is asked."""
    go_on: str = Field(default="Go on", pattern=r"\w")
    """The words with which the moderator asks for another round."""
    oppose_prompt: OnTheDebate = (
        "{question}\n\n{debate}\n\nYou are Speaker 2, and you think that Speaker 1 is mistaken. "
        "Give your own answer, with your reasons."
    )
    """The prompt for the second speaker's opening. Each of these prompts must contain `{question}`
    and `{debate}`."""
    rebut_prompt: OnTheDebate = (
        "{question}\n\n{debate}\n\nYou are {speaker}. Say whether the other speaker's last "
        "argument convinces you, and give your answer with your reasons."
    )
    """The prompt for each later speech. It may contain `{speaker}`."""
    moderate_prompt: OnTheDebate = (
        "{question}\n\n{debate}\n\nYou moderate this debate. If it is not yet clear who is right, "
        f'write only "{{go_on}}". Otherwise, {_IN_FULL}.'
    )
    """The moderator's prompt. It may contain `{go_on}`."""
    list_prompt: OnTheDebate = (
        "{question}\n\n{debate}\n\nList the answers that the speakers give, without reasons."
    )
    """The prompt that asks the judge for the candidates."""
    judge_prompt: OnTheDebate = (
        "{question}\n\n{debate}\n\nThe candidates:\n{candidates}\n\n"
        f"Decide which candidate is right, and {_IN_FULL}."
    )
    """The prompt that asks the judge for the reply. It may contain `{candidates}`."""

    @property
    def most_calls(self) -> int:
        return 3 * self.rounds + 2

    async def solve(self, solver: Solver) -> None:
        speeches = [solver.keep(await solver.ask("draft")).text]

        async def speak(role: str, prompt: str) -> None:
            texts = {"debate": _transcript(speeches), "speaker": _speaker(len(speeches))}
            speeches.append((await solver.ask(role, prompt, **texts)).text)

        await speak("opposition", self.oppose_prompt)
        for number in range(self.rounds):
            for _ in range(2 if number else 0):
                await speak("rebuttal", self.rebut_prompt)
            texts = {"debate": _transcript(speeches), "go_on": self.go_on}
            ruling = await solver.ask("moderation", self.moderate_prompt, **texts)
            if self._lets_go_on(ruling):
                continue
            if _only_names_a_speaker(ruling.text):
                solver.discard(ruling)
            elif solver.keep_if_whole(ruling):
                return
        await self.judge(solver, _transcript(speeches[:2]))

    async def judge(self, solver: Solver, openings: str) -> None:
        listed = await solver.ask("candidates", self.list_prompt, debate=openings)
        texts = {"debate": openings, "candidates": listed.text}
        solver.keep_if_whole(await solver.ask("judgement", self.judge_prompt, **texts))

    def _lets_go_on(self, ruling: Written) -> bool:
        """In any clause, since such a ruling taken for the reply would spoil a good draft."""
        clauses = (replace(ruling, text=text) for text in re.split(r"[,;:.\n]", ruling.text))
        return any(clause.signals(self.go_on) for clause in clauses if clause.text.strip())


def _only_names_a_speaker(ruling: str) -> bool:
    rest, mentions = re.subn(r"(?i)speaker [12]", "", ruling)
    return bool(mentions) and len(rest.split()) <= VERDICT_WORDS and not re.search(r"\d", rest)


def _speaker(turn: int) -> str:
    return f"Speaker {turn % 2 + 1}"


def _transcript(speeches: list[str]) -> str:
    return "\n\n".join(f"{_speaker(turn)}: {text}" for turn, text in enumerate(speeches))
