"""Dr. GRPO: GRPO without its two normalisations (arXiv:2503.20783).

    A    = R - mean(R), within the group                         `group_advantages`
    L    = PPO's clipped loss of a token, with the advantage A   `clipped_loss`
    loss = sum of L over all tokens / (replies * N)              `fixed_length`

R is a reply's outcome reward, a group is the replies to one prompt, and N is the length limit.
"""

from typing import ClassVar

from reflectory.methods.baselines.grpo import Grpo
from reflectory.training.losses.advantages import Deviation
from reflectory.training.losses.signals import AggregationName


class DrGrpo(Grpo):
    """Dr. GRPO divides neither by a group's standard deviation nor by a reply's length."""

    paper: ClassVar[str] = "arXiv:2503.20783"

    name: str = "dr_grpo"
    std: Deviation = "none"
    aggregation: AggregationName = "fixed_length"
