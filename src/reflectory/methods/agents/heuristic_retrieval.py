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
    """No training: at test time, show the skills that were mined from the most similar tasks."""

    paper: ClassVar[str] = "arXiv:2603.24639"
    adds_context: ClassVar[bool] = True

    name: str = "heuristic_retrieval"
    skills: Annotated[str, Names("skills")]
    """Mined `skills`."""
    top_k: NonNegativeInt = 20
    """How many are shown."""
    prompt: Annotated[str, with_placeholders("question", "skills")] = (
        "Lessons from earlier tasks:\n{skills}\n\n{question}"
    )
    """With `{question}` and `{skills}`."""

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        texts = read_skills(resources.folder(self.skills))
        return [ContextBank("skill_advantage", texts, self.prompt, "skills")]

    def write_decoding_assets(
        self, folder: Path, model: LanguageModel, problems: list[Problem], resources: Resources
    ) -> None:
        """Only skills from the arm's training problems are kept, so none is from a test."""
        texts = read_skills(resources.folder(self.skills))
        known = [(p.question, text) for p in problems for text in texts.get(p.id, ())]
        if not known:
            raise ReflectoryError(
                f"'{self.skills}' has no skill from this arm's training problems."
            )
        Heuristics(list(dict.fromkeys(known)), self.top_k, self.prompt).save(folder)
