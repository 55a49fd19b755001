from typing import ClassVar

from reflectory.methods.baselines.grpo import Grpo
from reflectory.training.losses.advantages import Deviation
from reflectory.training.losses.signals import AggregationName


class DrGrpo(Grpo):
    """GRPO that divides neither by a group's deviation nor by a reply's length."""

    paper: ClassVar[str] = "arXiv:2503.20783"

    name: str = "dr_grpo"
    std: Deviation = "none"
    aggregation: AggregationName = "fixed_length"
