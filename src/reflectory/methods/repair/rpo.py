"""The preference pairs of Reflective Preference Optimization (arXiv:2512.13240).

    m    = s(y+) - s(y-)                              `pair_margins`
    loss = mean over pairs of -ln sigmoid(beta * m)   `preference_loss`

y- is a model's wrong reply, and y+ is its right reply after a critic's hint about y-. The pairs are
mined before training, and the hint is left out of the prompt. s is the sum over a reply's tokens of
ln p - ln ref, where p is the policy and ref is the policy when the phase began. This is DPO's loss:
the paper's other terms are not built.
"""

from typing import Annotated, ClassVar

from reflectory.methods.repair.dpo import Dpo
from reflectory.settings import Names


class Rpo(Dpo):
    """RPO is DPO on pairs of a failure and the same model's retry after a critic's hint."""

    paper: ClassVar[str] = "arXiv:2512.13240"

    name: str = "rpo"
    pairs: Annotated[str, Names("hinted_pairs")]
    """The entry of `mined`, of kind `hinted_pairs`, that holds the preference pairs."""
