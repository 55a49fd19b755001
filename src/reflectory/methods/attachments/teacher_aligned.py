"""Teacher-aligned prompts for on-policy distillation (arXiv:2604.13016).

    P(a prompt is from an aligned domain) = share                    `TeacherAligned.problems`
    both models read an aligned question in the teacher's template   `TeacherAligned.reword`
    loss = the host's loss, unchanged                                `TeacherAligned.attach`

The `aligned` domains are those that the teacher was post-trained on. The other prompts keep the
student's entropy up.
"""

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
    """This takes most prompts from the teacher's own training domains, in the teacher's wording."""

    paper: ClassVar[str] = "arXiv:2604.13016"
    usual_host: ClassVar[dict[str, Any]] = {"name": "opd"}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.PROMPTS,)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.PROMPTS,)

    name: str = "teacher_aligned"
    aligned: Domains = Field(min_length=1)
    """The domains that the teacher was post-trained on."""
    share: float = Field(default=0.75, gt=0, le=1)
    """The share of prompts that come from the `aligned` domains. The rest come from the other
    domains."""
    prompt: Annotated[str, with_placeholders("question")] = "{question}"
    """The template in which both student and teacher read the questions of the `aligned` domains.
    It must contain `{question}`."""

    @model_validator(mode="after")
    def _can_reword(self) -> Self:
        if self.prompt != "{question}":
            self.require(Hook.TEACHER_GUIDANCE)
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
