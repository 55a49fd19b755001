"""TAPO, later TemplateRL: rollouts that follow templates of thought (arXiv:2505.15692).

    T    = the templates whose complexity is nearest to the problem's          `Library.nearest`
    each rollout follows one of T, with one action for each step               `Tapo.generate`
    A    = R - mean(R), among the rollouts of one template                     `group_advantages`
    loss = Dr. GRPO's loss, as if the policy had replied without the template  `Grpo.loss_term`

A template is a mined sequence of reasoning actions, such as to decompose or to check. R is a
rollout's outcome reward.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import BASIC, Hook
from reflectory.methods.baselines.dr_grpo import DrGrpo
from reflectory.mining.patterns import Library
from reflectory.settings import Names
from reflectory.training.batch import Step, as_if_sampled, rows_by_group
from reflectory.training.objective import Objective, Setup


class Tapo(DrGrpo):
    """TAPO guides rollouts with reasoning templates that solved problems of similar complexity."""

    paper: ClassVar[str] = "arXiv:2505.15692"
    offers: ClassVar[frozenset[Hook]] = BASIC
    plays_episodes: ClassVar[bool] = False

    name: str = "tapo"
    patterns: Annotated[str, Names("patterns")]
    """The entry of `mined`, of kind `patterns`, that holds the library of templates."""
    templates: PositiveInt = 2
    """The number of templates for each prompt. They share the prompt's rollouts, and each
    template's rollouts form a group."""
    rollouts: int = Field(default=16, ge=2)
    """The number of replies that are sampled for each prompt, over all of its templates."""

    @model_validator(mode="after")
    def _fills_each_group(self) -> Self:
        if self.rollouts < 2 * self.templates:
            raise ValueError("each template needs two rollouts: raise `rollouts`")
        return self

    def objective(self, setup: Setup) -> Objective:
        library = Library.read(setup.resources.folder(self.patterns))
        if not library.templates:
            raise ReflectoryError(f"'{self.patterns}' is empty: its search solved no problem.")
        judge = setup.start if library.guiding.judge_prompt else setup.policy
        return replace(super().objective(setup), generate=partial(self.generate, library, judge))

    def generate(
        self, library: Library, judge: LanguageModel, step: Step, requests: list[Request], seed: int
    ) -> list[Trajectory]:
        groups, guiding = rows_by_group(r.group for r in requests), library.guiding
        questions = [requests[rows[0]].problem.question for rows in groups]
        guided = []
        complexities = guiding.complexities(LocalGenerator(judge), questions)
        for rows, complexity in zip(groups, complexities, strict=True):
            nearest = library.nearest(complexity, self.templates)
            for place, row in enumerate(rows):
                template = place * len(nearest) // len(rows)
                group = requests[row].group * self.templates + template
                guided.append((replace(requests[row], group=group), nearest[template]))
        replies = guiding.roll_out(
            LocalGenerator(step.policy), guided, step.training.sampling, seed
        )
        return as_if_sampled(step, replies)
