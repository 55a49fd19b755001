from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from reflectory.engine.scorer import Distribution
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.training.batch import Batch
from reflectory.training.losses.distillation import Target, target_of
from reflectory.training.losses.divergences import kl
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup


class EntropyOpd(Attachment):
    """Where the teacher is unsure, also cover all of its likely tokens."""

    paper: ClassVar[str] = "arXiv:2603.07079"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD
    needs: ClassVar[tuple[Hook, ...]] = (Hook.TEACHER,)

    name: str = "entropy_opd"
    threshold: NonNegativeFloat = 0.8
    """The teacher's entropy above which the forward KL is added."""
    weight: NonNegativeFloat = 1.0
    """Of the forward KL."""
    top_k: PositiveInt = 16
    """How many of the teacher's likeliest tokens it covers."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        assert host.teacher_of
        return replace(host, terms=(*host.terms, partial(self.cover, target_of(host.teacher_of))))

    def cover(self, target: Target, batch: Batch) -> Signal:
        teacher_at = target(batch)

        def look(at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            teacher = teacher_at(at)
            top = teacher.top(self.top_k)
            return teacher.entropy(), top, teacher.logprobs.gather(-1, top).log_softmax(-1)

        entropies, top, wanted = batch.share.map(look, batch.step.policy.chat.vocabulary_size)
        is_open = entropies > self.threshold
        batch.step.log("unsure_share", is_open.float().mean().item())

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return kl(wanted[at], policy.logprobs.gather(-1, top[at]))

        return Signal("covering", loss, batch.mask, weight=self.weight, zero_gradient=~is_open)
