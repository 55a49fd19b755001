"""RLRF: preferences from a judge's ratings and from rewrites on its feedback (arXiv:2403.14238).

    m    = s(y+) - s(y-)                              `pair_margins`
    loss = mean over pairs of -ln sigmoid(beta * m)   `preference_loss`

A judge rates a model's replies to a problem, and the model rewrites the best in view of the judge's
feedback. y+ and y- are the highest and the lowest rated of all these. The pairs are mined before
training, and the feedback is left out of the prompt. s is DPO's log-ratio of a reply.
"""

from typing import Annotated, ClassVar

from reflectory.methods.repair.dpo import Dpo
from reflectory.settings import Names


class Rlrf(Dpo):
    """RLRF is DPO on a judge's best and worst reply, after the best was rewritten on feedback."""

    paper: ClassVar[str] = "arXiv:2403.14238"

    name: str = "rlrf"
    pairs: Annotated[str, Names("refined_pairs")]
    """The entry of `mined`, of kind `refined_pairs`, that holds the preference pairs."""
