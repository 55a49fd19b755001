from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from reflectory.engine.trajectory import POLICY, TEACHER, Request
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Hook
from reflectory.settings import Domains
from reflectory.tasks.problems import Problem, of_domains
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup


class TeacherAligned(Attachment):
    """Draw most prompts from what the teacher was trained on, in the wording that it saw."""

    paper: ClassVar[str] = "arXiv:2604.13016"
    usual_host: ClassVar[dict[str, Any]] = {"name": "opd"}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.PROMPTS,)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.PROMPTS,)

    name: str = "teacher_aligned"
    aligned: Domains = Field(min_length=1)
    """The domains of the teacher's own post-training."""
    share: float = Field(default=0.75, gt=0, le=1)
    """The share of prompts from those domains. The rest come from the others."""
    prompt: Annotated[str, with_placeholders("question")] = "{question}"
    """How student and teacher read those prompts, with `{question}`."""

    @model_validator(mode="after")
    def _can_reword(self) -> Self:
        self.require(*[Hook.TEACHER_GUIDANCE] * (self.prompt != "{question}"))
        return self

    def problems(self, setup: Setup) -> list[Problem]:
        own = of_domains(setup.problems, self.aligned)
        others = [p for p in setup.problems if p.domain not in self.aligned and self.share < 1]
        return [
            *(replace(p, source="aligned", weight=self.share) for p in own),
            *(replace(p, source="other", weight=round(1 - self.share, 12)) for p in others),
        ]

    def attach(self, host: Objective, setup: Setup) -> Objective:
        if self.prompt == "{question}":
            return host
        return replace(host, guides=(self.reword, *host.guides))

    def reword(self, step: Step, requests: list[Request]) -> list[Request]:
        def worded(request: Request) -> Request:
            context = in_context(self.prompt, "question", request.problem.question)
            return request.showing(POLICY, context).showing(TEACHER, context)

        return [worded(r) if r.problem.domain in self.aligned else r for r in requests]
