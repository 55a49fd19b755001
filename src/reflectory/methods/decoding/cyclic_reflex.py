from pathlib import Path
from typing import ClassVar

from pydantic import Field, PositiveInt

from reflectory.engine.generation.variants import save_variant
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Untrained
from reflectory.tasks.problems import Problem


class CyclicReflex(Untrained):
    """No training: make words of rethinking likelier and rarer in turn, as a reply grows."""

    paper: ClassVar[str] = "arXiv:2506.11077"
    plays_episodes: ClassVar[bool] = False

    name: str = "cyclic_reflex"
    words: tuple[str, ...] = Field(default=("wait", "but", "alternatively"), min_length=1)
    """Those whose logits are changed."""
    amplitude: float = 5.0
    """Of the wave, in logits."""
    period: PositiveInt = 1200
    """Of the wave, in tokens. The default suits replies of thousands of tokens."""

    def write_decoding_assets(
        self, folder: Path, model: LanguageModel, problems: list[Problem], resources: Resources
    ) -> None:
        if not (tokens := sorted(model.chat.single_tokens(self.words))):
            raise ReflectoryError(f"None of cyclic_reflex's `words` is one token of {model.name}.")
        save_variant(folder, "wave", tokens=tokens, amplitude=self.amplitude, period=self.period)
