"""Training problems that a method lengthens between steps.

The additions are in the step's memory, so a resumed run has the same ones. A lengthened problem
holds its original whole, and curation has kept every such copy of a test problem out of training.
"""

from dataclasses import dataclass, replace

from reflectory.engine.generation.episodes import fits
from reflectory.engine.trajectory import Request
from reflectory.mining.pairs import with_solution
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step


@dataclass(frozen=True)
class Lengthened(Problem):
    original_id: str = ""
    added: tuple[str, ...] = ()  # with which its question ends


def additions_of(problem: Problem) -> tuple[str, ...]:
    return problem.added if isinstance(problem, Lengthened) else ()


class Pool:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._added: dict[str, list[str]] = step.memory.setdefault("additions", {})  # by id

    def current(self, original: Problem) -> Lengthened:
        added = self._added.get(original.id, [])
        question = "\n\n".join([original.question, *added])
        fields = with_solution(replace(original, question=question), original.solution)
        return Lengthened(**fields, original_id=original.id, added=tuple(added))

    def lengthen(self, problem: Lengthened, text: str) -> bool:
        """False if the text is empty or there already, or would leave no room for a reply."""
        longer = Request(replace(problem, question=f"{problem.question}\n\n{text}"))
        is_new = bool(text) and text not in problem.added
        if is_added := is_new and fits(
            self._step.policy, longer, self._step.training.max_new_tokens
        ):
            self._added[problem.original_id] = [*problem.added, text]
        return is_added
