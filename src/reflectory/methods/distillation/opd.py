from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import TEACHER
from reflectory.methods.base import DISTILLING, FROM_A_TEACHER, ON_WRITTEN_TOKENS, Hook, Method
from reflectory.methods.baselines.sft import DemonstrationsName, solved_problems
from reflectory.settings import ScorerName
from reflectory.training.losses.distillation import (
    Divergence,
    TeacherOf,
    always,
    sampled_opd,
    target_of,
)
from reflectory.training.losses.divergences import Support, SupportName
from reflectory.training.losses.signals import AGGREGATIONS, Term
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import MixedSource, demonstrations, on_policy
from reflectory.training.settings import UnitInterval


class Opd(Method):
    """On-policy distillation: match a teacher at every position of the student's own replies."""

    paper: ClassVar[str] = "arXiv:2604.13016, arXiv:2306.13649"
    offers: ClassVar[frozenset[Hook]] = DISTILLING | FROM_A_TEACHER

    name: str = "opd"
    teacher: ScorerName
    """A model or a teacher."""
    rollouts: PositiveInt = 4
    """Replies for each prompt."""
    tokens: Literal["full", "top_k", "sampled"] = "full"
    """Compare on the whole vocabulary, on a top k, or on the sampled token alone."""
    divergence: Literal["reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """Between the student and the teacher."""
    jsd_beta: float = Field(default=0.5, gt=0, lt=1)
    """With `jsd`: the teacher's share of the mixture."""
    top_k: PositiveInt = 16
    """With `tokens: top_k`: how many."""
    top_k_of: SupportName = "student"
    """Whose top k."""
    tail: bool = False
    """Compare the mass outside the top k as one more outcome, rather than renormalise."""
    aggregation: Literal["token_mean", "sequence_mean"] = "token_mean"
    """How the tokens' losses are averaged."""
    clip_low: UnitInterval = 0.2
    """With `tokens: sampled`: how far below 1 the ratio may go."""
    clip_high: NonNegativeFloat = 0.2
    """With `tokens: sampled`: how far above 1 the ratio may go."""
    fixed_share: UnitInterval = 0.0
    """GKD's 1 - lambda: the share of steps that use written solutions in place of rollouts."""
    demonstrations: DemonstrationsName = None
    """Where those solutions come from, as in `sft`."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.tokens == "sampled" and (self.divergence != "reverse_kl" or self.fixed_share):
            raise ValueError(
                "`tokens: sampled` estimates only the reverse KL, and only on the student's own "
                "samples. Use `full` or `top_k`"
            )
        self.support()  # refuses one on which nothing can be learnt
        unused = {
            "`tokens: top_k`": self.tokens != "top_k" and {"top_k", "top_k_of", "tail"},
            "`tokens: sampled`": self.tokens != "sampled" and {"clip_low", "clip_high"},
            "`divergence: jsd`": self.divergence != "jsd" and {"jsd_beta"},
            "a `fixed_share` above 0": not self.fixed_share and {"demonstrations"},
        }
        for needed, keys in unused.items():
            self.refuse_unused(f"without {needed}", *sorted(keys or ()))
        return self

    def support(self) -> Support:
        return Support(self.top_k if self.tokens == "top_k" else None, self.top_k_of, self.tail)

    @property
    def hooks(self) -> frozenset[Hook]:
        if self.fixed_share:
            return self.offers - {Hook.GROUPS, Hook.GRADES, Hook.UNFINISHED, Hook.PROMPTS}
        return self.offers | ON_WRITTEN_TOKENS if self.tokens == "sampled" else self.offers

    def objective(self, setup: Setup) -> Objective:
        teacher_of = always(View(setup.resources.model(self.teacher), TEACHER))
        problems = (
            solved_problems(setup, self.demonstrations) if self.fixed_share else setup.problems
        )
        mixed = MixedSource(on_policy, demonstrations, self.fixed_share)
        source = mixed if self.fixed_share else None
        terms = (self._term(teacher_of),)
        return Objective(problems, terms, self.rollouts, source=source, teacher_of=teacher_of)

    def _term(self, teacher_of: TeacherOf) -> Term:
        aggregation = AGGREGATIONS[self.aggregation]
        if self.tokens == "sampled":
            return sampled_opd(teacher_of, self.clip_low, self.clip_high, aggregation)
        beta = {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": self.jsd_beta}[self.divergence]
        return Divergence(target_of(teacher_of), beta, self.support(), aggregation)
