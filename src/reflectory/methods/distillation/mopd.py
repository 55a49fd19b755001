from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import TEACHER
from reflectory.errors import ReflectoryError
from reflectory.methods.base import DISTILLING, FROM_A_TEACHER, ON_WRITTEN_TOKENS, Hook, Method
from reflectory.settings import Names, NamesDomains
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import GroupRelative
from reflectory.training.losses.distillation import TeacherLogRatio, TeacherOf, by_domain, target_of
from reflectory.training.losses.policy_gradient import bounded_ratio
from reflectory.training.losses.signals import Signal, sequence_mean
from reflectory.training.objective import Objective, Setup


class Mopd(Method):
    """Distil each domain from its own teacher."""

    paper: ClassVar[str] = "arXiv:2601.02780"
    offers: ClassVar[frozenset[Hook]] = DISTILLING | FROM_A_TEACHER | ON_WRITTEN_TOKENS

    name: str = "mopd"
    teachers: Annotated[dict[str, str], Names("model", scores_tokens=True), NamesDomains()] = Field(
        min_length=1
    )
    """A model for each domain. A problem of any other domain is an error."""
    rollouts: PositiveInt = 4
    """Replies for each prompt."""
    outcome_weight: NonNegativeFloat = 0.0
    """Of GRPO's advantage, which is added to the teacher's."""
    ratio_range: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(gt=1)]] = (
        0,
        1e9,
    )
    """A token counts only while its probability is within these multiples of the sampler's."""

    @property
    def hooks(self) -> frozenset[Hook]:
        return self.offers - {Hook.UNFINISHED} if self.outcome_weight else self.offers

    def objective(self, setup: Setup) -> Objective:
        problems = setup.answered_problems(self.name) if self.outcome_weight else setup.problems
        for domain in sorted({problem.domain for problem in problems} - self.teachers.keys()):
            raise ReflectoryError(
                f"mopd has no teacher for '{domain}'. Add one, or set the arm's `domains`."
            )
        models = {domain: setup.resources.model(name) for domain, name in self.teachers.items()}
        teacher_of = by_domain({d: View(model, TEACHER) for d, model in models.items()})
        return Objective(
            problems, (Routed(self, teacher_of),), self.rollouts, teacher_of=teacher_of
        )


@dataclass(frozen=True)
class Routed:
    settings: Mopd
    teacher_of: TeacherOf

    def __call__(self, batch: Batch) -> Signal:
        shaped = batch.shaped(TeacherLogRatio(self.teacher_of)(batch))
        advantages, (low, high) = shaped.values, self.settings.ratio_range
        if self.settings.outcome_weight:
            advantages = advantages + self.settings.outcome_weight * GroupRelative()(batch)

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            ratios = bounded_ratio(policy.sampled.detach() - batch.sampler_logprobs[at])
            weights = ratios * (low <= ratios) * (ratios <= high)
            return -weights * advantages[at] * policy.sampled

        teacher = target_of(self.teacher_of)(batch)
        return Signal(
            "policy",
            loss,
            shaped.mask,
            sequence_mean,
            rewards=lambda: shaped.values,
            teacher=teacher,
        )
