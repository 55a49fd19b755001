"""DPO and IPO with the policy's own estimate of a pair's gap in quality (arXiv:2405.21040).

    m    = DPO's margin of a pair, without its beta                     `pair_margins`
    m'   = the same, after a request for the best possible reply        `SelfRefinedDpo.term`
    DPO  = -ln sigmoid(beta * (m - strength * sg(m')))                  `SelfRefinedDpo.losses`
    IPO  = (m - strength * sg(m') - 1 / (2 * beta))^2                   `SelfRefinedDpo.losses`

sg stops the gradient. A pair that the policy sees as far apart is thus pushed further apart.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Trajectory
from reflectory.methods.repair.dpo import Dpo
from reflectory.tasks.prompts import Context
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.pairs import of_each_reply, pair_margins, pair_term
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup

REQUESTED = "requested"  # the reader of the request


class SelfRefinedDpo(Dpo):
    """This is DPO or IPO with a wider margin for the pairs that the policy sees as far apart."""

    paper: ClassVar[str] = "arXiv:2405.21040"

    name: str = "self_refined_dpo"
    request: str = "Give the most accurate and most helpful reply that you can."
    """The sentence before the question under which the policy judges a pair."""
    strength: float = Field(default=0.3, ge=0, lt=1)
    """The paper's lambda, by which the margin under that sentence is multiplied."""
    loss: Literal["dpo", "ipo"] = "dpo"
    """Whether the margin goes into DPO's logistic loss or IPO's squared one."""

    def objective(self, setup: Setup) -> Objective:
        dpo, term = super().objective(setup), partial(self.term, setup.start)
        return replace(dpo, terms=(term,), reviews=(*dpo.reviews, self.with_request))

    def with_request(self, step: Step, replies: list[Trajectory]) -> list[Trajectory]:
        def asked(reply: Trajectory) -> Trajectory:
            # As the private part, it gives way to a pair that only just fits.
            shown = Context("", f"{self.request}\n\n", reply.request.problem.question)
            return replace(reply, request=reply.request.showing(REQUESTED, shown))

        return [*map(asked, replies)] if self.request else replies

    def term(self, reference: LanguageModel, batch: Batch) -> Signal:
        now, then = (
            batch.scores(View(m, REQUESTED)).sampled for m in (batch.step.policy, reference)
        )
        gaps = pair_margins(of_each_reply(batch, now - then))  # [pairs]
        batch.step.log("preference/own_margin", *(self.beta * gaps).tolist())
        return pair_term(batch, View(reference), self.beta, partial(self.losses, gaps))

    def losses(self, gaps: Tensor, log_ratios: Tensor) -> Tensor:
        margins = pair_margins(log_ratios) - self.strength * gaps
        if self.loss == "ipo":
            return (margins - 1 / (2 * self.beta)).square()
        return -logsigmoid(self.beta * margins)
