"""Pre-DPO: DPO with a guiding reference model (arXiv:2504.15843).

    guide = the result of DPO from the starting model                          `PreDpo.phases`
    m     = s(chosen) - s(rejected)                                            `pair_margins`
    loss  = mean over pairs of -ln sigmoid(beta * m), from the start again     `PreDpo.guided`

s is the sum over a reply's tokens of ln p - ln guide, and p is the policy.
"""

from typing import ClassVar

from reflectory.methods.base import Hook
from reflectory.methods.repair.dpo import Dpo
from reflectory.training.objective import Objective, Phase, Setup, WeightSlots
from reflectory.training.settings import Training


class PreDpo(Dpo):
    """Pre-DPO runs DPO, and then starts again with the first result as the reference model."""

    paper: ClassVar[str] = "arXiv:2504.15843"
    offers: ClassVar[frozenset[Hook]] = frozenset()

    name: str = "pre_dpo"
    guide_training: Training | None = None
    """The training settings of the first run, which makes the reference model. By default, they are
    those of the second run."""

    def phases(self, training: Training) -> list[Phase]:
        first = WeightSlots(start_kept_as="base", kept_as="guide")
        again = WeightSlots(starts_from="base", reads=("guide",))
        # One random stream for both runs, so that the guide has seen the pairs that it weighs.
        return [
            Phase("dpo", self.objective, self.guide_training or training, first, stream="pairs"),
            Phase(self.name, self.guided, training, again, stream="pairs"),
        ]

    def guided(self, setup: Setup) -> Objective:
        return self.against(setup.saved_weights["guide"], setup)
