"""Regulated on-policy distillation: bounding a teacher's token rewards (arXiv:2607.13399).

    A    = sign(r) * ln(1 + |r|), or clip(r, bounds)   `RegulatedOpd.regulate`
    loss = the host's loss, with A in place of r       `RegulatedOpd.attach`

r is the host's token reward. By default it is ln q(y) - ln p_old(y), where q is the teacher, y is
the sampled token, and p_old is the student when it sampled.
"""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.objective import Objective, Setup


class RegulatedOpd(Attachment):
    """Regulated OPD compresses or clips a teacher's largest token rewards."""

    paper: ClassVar[str] = "arXiv:2607.13399"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD
    needs: ClassVar[tuple[Hook, ...]] = (Hook.TOKEN_REWARDS,)

    name: str = "regulated_opd"
    regulator: Literal["log", "clip"] = "log"
    """Whether the token rewards are compressed logarithmically or clipped to `bounds`."""
    bounds: tuple[float, float] = (-10, 10)
    """The lowest and the highest token reward. It needs `regulator: clip`."""

    @model_validator(mode="after")
    def _bounds_apply(self) -> Self:
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("`bounds` is the lowest reward, then a higher one")
        if self.regulator == "log" and self.bounds != type(self).model_fields["bounds"].default:
            raise ValueError("`bounds` has no effect without `regulator: clip`")
        return self

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, shapers=(*host.shapers, self.regulate))

    def regulate(self, batch: Batch, rewards: TokenRewards) -> TokenRewards:
        if self.regulator == "clip":
            return replace(rewards, values=rewards.values.clamp(*self.bounds))
        return replace(rewards, values=rewards.values.sign() * rewards.values.abs().log1p())
