from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from reflectory.engine.loading.resources import before
from reflectory.engine.scorer import Distribution, View
from reflectory.methods.base import DISTILLING, Hook, Method
from reflectory.settings import PairName
from reflectory.training.batch import Batch
from reflectory.training.losses.distillation import Shift
from reflectory.training.losses.divergences import kl
from reflectory.training.losses.policy_gradient import clipped_loss, k3
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval

K3_CAP = 10.0
CLIP = 0.2  # of a candidate's ratio, which leaves 1 only with several updates in a step


class DirectOpd(Method):
    """Reward the student with what RL changed in a weak teacher, anchored to its own start."""

    paper: ClassVar[str] = "arXiv:2607.05394"
    offers: ClassVar[frozenset[Hook]] = DISTILLING | {Hook.TOKEN_REWARDS}

    name: str = "direct_opd"
    teacher: PairName
    """A teacher, whose change from before to after is the reward."""
    swapped: bool = False
    """A control: reward the opposite of what RL changed."""
    rollouts: PositiveInt = 4
    """Replies for each prompt."""
    top_k: PositiveInt = 16
    """How many of the student's likeliest tokens are rewarded at each position."""
    anchor: Literal["k3", "exact"] = "k3"
    """The penalty for leaving the start. `exact` is the reverse KL."""
    anchor_start: NonNegativeFloat = 2.5
    """The anchor's weight at the first step."""
    anchor_min: NonNegativeFloat = 0.5
    """The least that weight may become."""
    anchor_max: NonNegativeFloat = 2.5
    """The most that weight may become."""
    anchor_rate: UnitInterval = 0.01
    """That weight's relative change in a step; 0 fixes it."""

    @model_validator(mode="after")
    def _starts_within_bounds(self) -> Self:
        if not self.anchor_min <= self.anchor_start <= self.anchor_max:
            raise ValueError("anchor_start must lie between anchor_min and anchor_max")
        return self

    def objective(self, setup: Setup) -> Objective:
        pair = [View(setup.resources.model(name)) for name in (self.teacher, before(self.teacher))]
        shift = Shift(*reversed(pair) if self.swapped else pair)
        term = AnchoredShift(self, shift, View(setup.start))
        return Objective(setup.problems, (term,), self.rollouts)


@dataclass(frozen=True)
class AnchoredShift:
    settings: DirectOpd
    shift: Shift
    start: View

    def __call__(self, batch: Batch) -> Signal:
        candidates, old, advantages = self.candidates(batch)
        weight = self._adapt_anchor(batch, float(advantages[batch.mask].sum()))
        start = batch.scores(self.start)
        at_start = start.sampled if self.settings.anchor == "k3" else None

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            log_ratios = policy.logprobs.gather(-1, candidates[at]) - old[at]
            shift = clipped_loss(log_ratios, advantages[at], CLIP, CLIP).sum(-1)
            if at_start is None:
                return shift + weight * kl(policy.logprobs, start.at(at).logprobs)
            return shift + weight * k3(policy.sampled, at_start[at]).clamp(max=K3_CAP)

        batch.step.log("expected_shift", advantages.sum(-1).mean().item())
        rewards = partial(self.shift.of_written, batch)
        after, earlier = (batch.scores(v).at for v in (self.shift.positive, self.shift.negative))
        return Signal(
            "anchored_shift", loss, batch.mask, rewards=rewards, teacher=after, baseline=earlier
        )

    def candidates(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The student's top k, their log-probabilities and their advantages: [positions, k]."""
        student, shift_at = batch.scores(View(batch.step.policy)), self.shift(batch)

        def compute(at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            predicted = student.at(at)
            top = predicted.top(self.settings.top_k)
            return top, predicted.logprobs.gather(-1, top), shift_at(at).gather(-1, top)

        candidates, logprobs, rewards = batch.share.map(compute, student.vocabulary_size)
        return candidates, logprobs, logprobs.softmax(-1) * batch.shaped(rewards).values

    def _adapt_anchor(self, batch: Batch, total_advantage: float) -> float:
        """A positive mean reward tightens the anchor, and a negative one loosens it."""
        settings, memory = self.settings, batch.step.memory
        sign = (total_advantage > 0) - (total_advantage < 0)
        weight: float = memory.get("anchor", settings.anchor_start) * (
            1 + settings.anchor_rate * sign
        )
        memory["anchor"] = weight = min(max(weight, settings.anchor_min), settings.anchor_max)
        batch.step.log("anchor_weight", weight)
        return weight
