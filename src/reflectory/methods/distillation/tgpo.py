"""TGPO: teacher-guided policy optimisation (arXiv:2605.13230).

    w    = max(weight - n * weight_decrement, 0)                 `Tgpo.weight_at`
    y*   = the token v with the highest q(v)                     `Tgpo.guidance_term`
    loss = GRPO's loss + w * mean over all tokens of -ln p(y*)   `Tgpo.guidance_term`

p is the policy and q is the teacher, at each position of the policy's own replies. n is the step,
counted from 0.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from reflectory.engine.scorer import Detail, Distribution, View
from reflectory.methods.baselines.grpo import Grpo
from reflectory.settings import ScorerName
from reflectory.training.batch import Batch
from reflectory.training.losses.signals import AggregationName, Signal
from reflectory.training.objective import Objective, Setup


class Tgpo(Grpo):
    """TGPO adds to GRPO a fading pull towards the teacher's likeliest token at each position."""

    paper: ClassVar[str] = "arXiv:2605.13230"
    teacher_detail: ClassVar[Detail] = Detail.TOP_K

    name: str = "tgpo"
    teacher: ScorerName
    """The model whose likeliest tokens the policy learns."""
    weight: NonNegativeFloat = 0.002
    """The weight of the teacher's guidance term at the first step."""
    weight_decrement: NonNegativeFloat = 1e-5
    """The amount by which the guidance term's weight falls at each step, until it is 0."""
    aggregation: AggregationName = "token_mean"
    entropy_bonus: NonNegativeFloat = 0.001

    def weight_at(self, step: int) -> float:
        return max(self.weight - step * self.weight_decrement, 0)

    def objective(self, setup: Setup) -> Objective:
        grpo, teacher = super().objective(setup), View(setup.resources.model(self.teacher))
        return replace(grpo, terms=(*grpo.terms, partial(self.guidance_term, teacher=teacher)))

    def guidance_term(self, batch: Batch, teacher: View) -> Signal:
        if not (weight := self.weight_at(batch.step.number)):  # the teacher is not even run
            return Signal("guidance", lambda policy, _: 0 * policy.sampled, batch.mask, weight=0)
        scores = batch.scores(teacher)
        teacher_at = scores.near_top(1)
        # [positions, 1]
        [best] = batch.share.map(lambda at: [teacher_at(at).top(1)], scores.vocabulary_size)

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return -policy.logprobs.gather(-1, best[at])[:, 0]

        def agrees() -> Tensor:
            return 2.0 * (best[:, 0] == batch.tokens) - 1

        return Signal(
            "guidance", loss, batch.mask, weight=weight, rewards=agrees, teacher=scores.at
        )
