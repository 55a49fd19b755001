from typing import ClassVar

from reflectory.methods.base import Hook
from reflectory.methods.repair.dpo import Dpo
from reflectory.training.objective import Objective, Phase, Setup, WeightSlots
from reflectory.training.settings import Training


class PreDpo(Dpo):
    """Run DPO, then start again with its result as the reference."""

    paper: ClassVar[str] = "arXiv:2504.15843"
    offers: ClassVar[frozenset[Hook]] = frozenset()

    name: str = "pre_dpo"
    guide_training: Training | None = None
    """The training of the first run. By default, that of the second."""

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
