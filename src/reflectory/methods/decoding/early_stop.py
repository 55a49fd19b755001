from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

from reflectory.engine.generation.variants import save_variant
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.methods.base import Untrained
from reflectory.tasks.problems import Problem


class EarlyStop(Untrained):
    """No training: end the reasoning once it has given so many candidate answers."""

    paper: ClassVar[str] = "arXiv:2510.08308"
    plays_episodes: ClassVar[bool] = False

    name: str = "early_stop"
    max_candidates: PositiveInt = 1
    """Candidate answers after which the reasoning ends."""

    def write_decoding_assets(
        self, folder: Path, model: LanguageModel, problems: list[Problem], resources: Resources
    ) -> None:
        save_variant(folder, "early_stop", max_candidates=self.max_candidates)
