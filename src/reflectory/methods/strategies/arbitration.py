"""The three answers of Reflect-R1, without its training (arXiv:2606.27922).

    y1 = an intuition, for which the model may call its tools         `Arbitration.solve`
    y2 = a reply from what those tools said, which does not see y1    `Arbitration.solve`
    y3 = a reply in view of y1 and y2, which may call tools again     `Arbitration.solve`

y3 is the final reply, unless it is cut off. Without tools, y2 is an independent second attempt.
"""

from typing import Annotated, ClassVar

from pydantic import Field

from reflectory.methods.solver import Solver
from reflectory.methods.strategy import Strategy
from reflectory.settings import Settings
from reflectory.tasks.prompts import with_placeholders


class ThreeAnswers(Settings):
    evidence_prompt: Annotated[str, with_placeholders("question", "evidence")] = (
        "{question}\n\nWhat the tools returned:\n{evidence}\n\nAnswer from this alone, and call no "
        'tool. If it does not settle the question, write only "{abstain}".'
    )
    """The prompt of the verification. It must contain `{question}` and `{evidence}`, and may
    contain `{abstain}`."""
    blind_prompt: Annotated[str, with_placeholders("question")] = (
        '{question}\n\nWork this out with care. If you cannot be sure, write only "{abstain}".'
    )
    """The prompt of the verification if no tool was called. It must contain `{question}`."""
    abstain: str = Field(default="Not sure", pattern=r"\w")
    """The words with which the verification declines to answer."""
    arbitration_prompt: Annotated[str, with_placeholders("question", "first", "second")] = (
        "{question}\n\nOne attempt:\n{first}\n\nAn independent attempt:\n{second}\n\n"
        "Either may be wrong. Settle the question, and reply to it in full."
    )
    """The prompt of the arbitration. It must contain `{question}`, `{first}` and `{second}`."""


class Arbitration(ThreeAnswers, Strategy):
    """The model answers, answers again without seeing that, and then decides between the two."""

    paper: ClassVar[str] = "arXiv:2606.27922"
    plays_episodes: ClassVar[bool] = True

    name: str = "arbitration"

    @property
    def most_calls(self) -> int:
        return 3

    async def solve(self, solver: Solver) -> None:
        first = solver.keep(await solver.play("intuition"))
        evidence = "\n".join(first.observations)
        wording = self.evidence_prompt if evidence else self.blind_prompt
        second = await solver.ask("verification", wording, evidence=evidence, abstain=self.abstain)
        texts = {"first": first.text, "second": second.text}
        solver.keep_if_whole(await solver.play("arbitration", self.arbitration_prompt, **texts))
