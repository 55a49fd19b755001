"""CyclicReflex: a cyclical schedule for reflection tokens (arXiv:2506.11077).

    d(t) = 4 * amplitude / period * |(t - period / 4) mod period - period / 2|   `triangle`
           - amplitude
    add d(t) to the logit of each of the words, until thinking ends              `Wave`

t is the number of tokens in the reply so far. Nothing is trained: this file saves the settings, and
the wave is applied when the model is evaluated.
"""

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
    """CyclicReflex trains nothing, and makes reflection words likelier and rarer in turn."""

    paper: ClassVar[str] = "arXiv:2506.11077"
    steers_decoding: ClassVar[bool] = True
    plays_episodes: ClassVar[bool] = False

    name: str = "cyclic_reflex"
    words: tuple[str, ...] = Field(default=("wait", "but", "alternatively"), min_length=1)
    """The reflection words whose logits are changed."""
    amplitude: float = 5.0
    """The amplitude of the triangular wave, in logits."""
    period: PositiveInt = 1200
    """The period of the triangular wave, in tokens. The default suits replies of thousands of
    tokens."""

    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        if not (tokens := sorted(model.chat.single_tokens(self.words))):
            raise ReflectoryError(f"None of cyclic_reflex's `words` is one token of {model.name}.")
        save_variant(folder, "wave", tokens=tokens, amplitude=self.amplitude, period=self.period)
