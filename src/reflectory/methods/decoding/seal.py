"""SEAL: steering a model away from needless reflection (arXiv:2504.07986).

    shift = strength * v                                             `Seal.write_decoding_assets`
    h     = h + shift, at the end of each step, until thinking ends  `Steer`

h is one layer's hidden state. The mined vector v is the mean of h before steps that carry the
solution on, minus its mean before steps that reflect or change approach. Nothing is trained: this
file saves the shift, and it is applied when the model is evaluated.
"""

from pathlib import Path
from typing import Annotated, ClassVar

from reflectory.engine.generation.variants import save_variant
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.methods.base import Untrained
from reflectory.mining.steering import read_steering
from reflectory.settings import Names
from reflectory.tasks.problems import Problem


class Seal(Untrained):
    """SEAL trains nothing, and steers a hidden state away from reflection between two steps."""

    paper: ClassVar[str] = "arXiv:2504.07986"
    steers_decoding: ClassVar[bool] = True
    plays_episodes: ClassVar[bool] = False

    name: str = "seal"
    steering: Annotated[str, Names("steering")]
    """The entry of `mined`, of kind `steering`, that holds the vector. It must come from a model of
    the same shape."""
    strength: float = 1.0
    """The factor by which the steering vector is multiplied."""

    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        mined = read_steering(resources, self.steering, model)
        shift = [self.strength * value for value in mined["vector"]]
        save_variant(
            folder, "steer", shift=shift, layer=mined["layer"], step_ends=mined["step_ends"]
        )
