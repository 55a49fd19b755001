"""Experiential Reflective Learning: retrieving heuristics at test time (arXiv:2603.24639).

    store the training problems' mined skills  `HeuristicRetrieval.write_decoding_assets`
    S = the top_k skills for x, by BM25        `Heuristics.shown_with`
    y ~ p(. | S, x)                            `Heuristics.shown_with`

x is a test problem, y is the reply, and p is the starting model, which is not trained. BM25
compares x with each skill and the task that it was mined from.
"""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import NonNegativeInt

from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Untrained
from reflectory.mining.heuristics import Heuristics
from reflectory.mining.skills import read_skills
from reflectory.settings import Names
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import ContextBank, with_placeholders


class HeuristicRetrieval(Untrained):
    """This trains nothing, and shows the skills of the most similar tasks at test time."""

    paper: ClassVar[str] = "arXiv:2603.24639"
    adds_context: ClassVar[bool] = True

    name: str = "heuristic_retrieval"
    skills: Annotated[str, Names("skills")]
    """The entry of `mined`, of kind `skills`, that the skills are retrieved from."""
    top_k: NonNegativeInt = 20
    """The most skills that are shown with a test problem."""
    prompt: Annotated[str, with_placeholders("question", "skills")] = (
        "Lessons from earlier tasks:\n{skills}\n\n{question}"
    )
    """The prompt that shows the skills. It must contain `{question}` and `{skills}`."""

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        texts = read_skills(resources.folder(self.skills))
        return [ContextBank("skill_advantage", texts, self.prompt, "skills")]

    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        """Only skills from the arm's training problems are kept, so none is from a test."""
        texts = read_skills(resources.folder(self.skills))
        known = [(p.question, text) for p in problems for text in texts.get(p.id, ())]
        if not known:
            raise ReflectoryError(
                f"'{self.skills}' has no skill from this arm's training problems."
            )
        Heuristics(list(dict.fromkeys(known)), self.top_k, self.prompt).save(folder)
