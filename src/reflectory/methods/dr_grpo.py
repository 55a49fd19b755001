from typing import ClassVar

from reflectory.methods.grpo import Grpo
from reflectory.training.advantages import Deviation
from reflectory.training.aggregation import AggregationName


class DrGrpo(Grpo):
    """GRPO that divides neither by a group's deviation nor by a reply's length."""

    paper: ClassVar[str] = "arXiv:2503.20783"

    name: str = "dr_grpo"
    std: Deviation = "none"
    aggregation: AggregationName = "fixed_length"
