"""MidSteer: turning one concept into another, and moving little else (arXiv:2605.05220).

    s = a' C+ (h - m) / a' C+ a                                      `gauge_of`
    h = h - strength * s * (a - b), at the end of each step          `Steer`

h is one layer's hidden state, with mean m and covariance C on any token, and C+ is the
pseudo-inverse. a and b are the mean of h - m before steps that reflect and before steps that carry
the solution on. So s says how much of a reflection h holds, and a state with none stays as it is.
"""

from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np

from reflectory.engine.generation.variants import save_variant
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Untrained
from reflectory.mining.steering import read_steering
from reflectory.settings import Names
from reflectory.tasks.problems import Problem


class MidSteer(Untrained):
    """MidSteer trains nothing, and steers a state away from reflection as far as it leans to it."""

    paper: ClassVar[str] = "arXiv:2605.05220"
    steers_decoding: ClassVar[bool] = True
    plays_episodes: ClassVar[bool] = False

    name: str = "mid_steer"
    steering: Annotated[str, Names("steering")]
    """The entry of `mined`, of kind `steering`. It must come from a model of the same shape."""
    strength: float = 1.0
    """The paper's beta. At 1, the mean state before a reflection becomes the mean state before a
    step that carries on."""

    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        mined = read_steering(resources, self.steering, model)
        if "gauge" not in mined:
            raise ReflectoryError(
                f"'{self.steering}' has only the vector of `seal`. Mine it again."
            )
        shift = [self.strength * value for value in mined["vector"]]  # b - a
        offset = -float(np.dot(mined["gauge"], mined["mean"]))
        where = {key: mined[key] for key in ("layer", "step_ends")}
        save_variant(folder, "steer", shift=shift, gauge=mined["gauge"], offset=offset, **where)
