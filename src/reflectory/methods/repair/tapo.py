from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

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
    """Roll out along patterns of thought that worked on problems of like complexity."""

    paper: ClassVar[str] = "arXiv:2505.15692"
    offers: ClassVar[frozenset[Hook]] = BASIC
    plays_episodes: ClassVar[bool] = False

    name: str = "tapo"
    patterns: Annotated[str, Names("patterns")]
    """Mined `patterns`."""
    templates: PositiveInt = 2
    """For each prompt. They share its rollouts, and each makes a group of its own."""
    rollouts: int = Field(default=16, ge=2)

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
        return replace(super().objective(setup), generate=Guided(library, self.templates, judge))


@dataclass(frozen=True)
class Guided:
    library: Library
    templates: int
    judge: LanguageModel

    def __call__(self, step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
        groups, guiding = rows_by_group(r.group for r in requests), self.library.guiding
        questions = [requests[rows[0]].problem.question for rows in groups]
        asked = []
        for rows, complexity in zip(
            groups, guiding.complexities(self.judge, questions), strict=True
        ):
            nearest = self.library.nearest(complexity, self.templates)
            for place, request in enumerate(map(requests.__getitem__, rows)):
                which = place * len(nearest) // len(rows)
                own = replace(request, group=request.group * self.templates + which)
                asked.append((own, nearest[which]))
        made = guiding.follower.roll_out(step.policy, asked, step.training.sampling, seed)
        return as_if_sampled(step, made)
