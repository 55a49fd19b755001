"""Early stopping of reflection, after "First Try Matters" (arXiv:2510.08308).

    c = the number of candidate answers in the reasoning so far           `candidates`
    once c >= max_candidates, close the thinking block or end the reply   `StopEarly`

c is counted at the end of each sentence. Nothing is trained: this file saves the setting, and the
rule is applied when the model is evaluated.
"""

from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

from reflectory.engine.generation.variants import save_variant
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.methods.base import Untrained
from reflectory.tasks.problems import Problem


class EarlyStop(Untrained):
    """Early stopping trains nothing, and ends the reasoning after a few candidate answers."""

    paper: ClassVar[str] = "arXiv:2510.08308"
    steers_decoding: ClassVar[bool] = True
    plays_episodes: ClassVar[bool] = False

    name: str = "early_stop"
    max_candidates: PositiveInt = 1
    """The number of candidate answers after which the reasoning is ended."""

    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        save_variant(folder, "early_stop", max_candidates=self.max_candidates)
