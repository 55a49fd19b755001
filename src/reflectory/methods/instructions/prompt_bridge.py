"""PromptBridge: carrying an instruction over to another model (arXiv:2512.01420).

    s_k, t_k = each model's best instruction for task k          `PromptBridge.evolved`
    d        = a summary of how each t_k differs from its s_k    `PromptBridge.search`
    t        = the new task's s, rewritten as d says             `PromptBridge.search`

s is for the source model and t for the target, which is the arm's start. The tasks k are other than
the new one, on which nothing is tried.
"""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from reflectory.methods.asking import Writer, writer_of
from reflectory.methods.instruction_search import Bench, InstructionSearch, Revision
from reflectory.mining.writers import TextGenerator
from reflectory.settings import Domains
from reflectory.tasks.problems import Problem, of_domains
from reflectory.tasks.prompts import with_placeholders


class PromptBridge(InstructionSearch):
    """PromptBridge learns how two models' best instructions differ, and adapts one to match."""

    paper: ClassVar[str] = "arXiv:2512.01420"

    name: str = "prompt_bridge"
    instruction: str = Field(min_length=1)
    """The instruction that suits the source model on the new task."""
    source: TextGenerator
    """The model or endpoint that the instruction was written for."""
    tasks: Domains = Field(min_length=1)
    """The domains of the training problems on which the two models are compared. Each is a task."""
    problems: PositiveInt = 20
    """The number of each task's problems that an instruction is tried on."""
    rounds: PositiveInt = 20
    """The number of rewrites that are tried, for each model on each task."""
    revise_prompt: Revision = (
        "A model scored {score} with these instructions:\n{instruction}\n\nIt did worst here:\n\n"
        "{failures}\n\nWrite better instructions for any such task. Write only them."
    )
    """The prompt that asks for a rewrite, with `{instruction}` and `{failures}`. It may contain
    `{score}`."""
    compare_prompt: Annotated[str, with_placeholders("pairs")] = (
        "These are the best instructions for two models, on the same tasks:\n\n{pairs}\n\n"
        "Say how those for the target differ from those for the source, whatever the task is."
    )
    """The prompt that asks how the instructions differ, with `{pairs}`."""
    adapt_prompt: Annotated[str, with_placeholders("differences", "instruction")] = (
        "How instructions for the target differ from those for the source:\n{differences}\n\n"
        "Instructions for the source:\n{instruction}\n\n"
        "Rewrite them for the target, and keep their task. Write only the new instructions."
    )
    """The prompt that asks for the adapted instruction, with `{differences}` and
    `{instruction}`."""

    def search(self, bench: Bench) -> str:
        given, pairs = bench.given, []
        source = writer_of(self.source, given.resources)
        for task in self.tasks:
            problems = bench.some_of(of_domains(given.problems, [task]))
            best = [self.evolved(bench, problems, write) for write in (source, given.write)]
            pairs.append(f"Source: {best[0] or 'None.'}\nTarget: {best[1] or 'None.'}")
        [differences] = bench.written(self.compare_prompt, [{"pairs": "\n\n".join(pairs)}])
        texts = {"differences": differences, "instruction": self.instruction}
        return (differences and bench.written(self.adapt_prompt, [texts])[0]) or self.instruction

    def evolved(self, bench: Bench, problems: list[Problem], write: Writer) -> str:
        best = bench.trial("", problems, write)
        for _ in range(self.rounds):
            if text := bench.revision(self.revise_prompt, best):
                best = max(best, bench.trial(text, problems, write), key=lambda one: one.score)
        return best.text
