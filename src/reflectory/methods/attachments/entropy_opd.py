"""Entropy-aware on-policy distillation (arXiv:2603.07079).

    q'   = q, renormalised on its own top k                          `EntropyOpd.forward_kl_term`
    F    = sum over those tokens v of q'(v) * (ln q'(v) - ln p(v))   `kl`
    loss = the host's loss + weight * mean over all tokens of        `EntropyOpd.forward_kl_term`
           F if H(q) > threshold, and else 0

p is the student, q is the teacher, and H is the entropy over the whole vocabulary. The student is
not renormalised.
"""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.training.batch import Batch
from reflectory.training.losses.distillation import TeacherOf, teacher_distributions
from reflectory.training.losses.divergences import kl
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup


class EntropyOpd(Attachment):
    """Entropy-aware OPD adds the forward KL at the positions where the teacher is unsure."""

    paper: ClassVar[str] = "arXiv:2603.07079"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD
    needs: ClassVar[tuple[Hook, ...]] = (Hook.TEACHER,)

    name: str = "entropy_opd"
    threshold: NonNegativeFloat = 0.8
    """The forward KL is added where the teacher's entropy, in nats, is above this value."""
    weight: NonNegativeFloat = 1.0
    """The weight of the forward KL."""
    top_k: PositiveInt = 16
    """The number of the teacher's likeliest tokens on which the forward KL is computed."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        assert host.teacher_of
        term = partial(self.forward_kl_term, teacher_of=host.teacher_of)
        return replace(host, terms=(*host.terms, term))

    def forward_kl_term(self, batch: Batch, teacher_of: TeacherOf) -> Signal:
        teacher_at = teacher_distributions(batch, teacher_of)

        def compute(at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            teacher = teacher_at(at)
            top = teacher.top(self.top_k)
            return teacher.entropy(), top, teacher.logprobs.gather(-1, top).log_softmax(-1)

        # [positions], [positions, k] and [positions, k]
        entropies, top, target = batch.share.map(compute, batch.step.policy.chat.vocabulary_size)
        is_unsure = entropies > self.threshold
        batch.step.log("unsure_share", is_unsure.float().mean().item())

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return kl(target[at], policy.logprobs.gather(-1, top[at]))

        return Signal("covering", loss, batch.mask, weight=self.weight, zero_gradient=~is_unsure)
