"""Agent-Pro: rewriting standing instructions after failures (arXiv:2402.17574).

    c = a rewrite of the instruction t, after a review of its failures   `Bench.revision`
    go on from c if it scores higher than t, and else try another c      `AgentPro.descend`

The search is depth-first, and goes back up once an instruction has had all its tries. Every
instruction is scored on the same training problems, and the best one is kept.
"""

from typing import ClassVar

from pydantic import PositiveInt

from reflectory.methods.instruction_search import Bench, InstructionSearch, Revision, Trial
from reflectory.tasks.problems import Problem


class AgentPro(InstructionSearch):
    """Agent-Pro rewrites an instruction after failures, and keeps rewrites that score higher."""

    paper: ClassVar[str] = "arXiv:2402.17574"

    name: str = "agent_pro"
    depth: PositiveInt = 4
    """The most rewrites, one upon another. The search ends when it gets that far."""
    tries: PositiveInt = 3
    """The most rewrites that are made of one instruction."""
    revise_prompt: Revision = (
        "A model had these instructions:\n{instruction}\n\nIt failed here:\n\n{failures}\n\n"
        "Think which of its beliefs about the task and about itself were unsound. Then write "
        "short instructions that put those beliefs right for any such task. Write only them."
    )
    """The prompt that asks for a rewrite, with `{instruction}` and `{failures}`. It may contain
    `{score}`."""

    def search(self, bench: Bench) -> str:
        problems = bench.some_of(bench.given.problems)
        self.descend(bench, problems, bench.trial(self.instruction, problems), self.depth)
        return max(bench.trials, key=lambda trial: trial.score).text

    def descend(self, bench: Bench, problems: list[Problem], last: Trial, depth: int) -> bool:
        """Whether the search is over, because it is deep enough or nothing fails any more."""
        if not depth or all(a.correct and a.measure == "accuracy" for a in last.attempts):
            return True
        for _ in range(self.tries):
            text = bench.revision(self.revise_prompt, last)
            if text and text not in (trial.text for trial in bench.trials):
                child = bench.trial(text, problems)
                if child.score > last.score and self.descend(bench, problems, child, depth - 1):
                    return True
        return False
