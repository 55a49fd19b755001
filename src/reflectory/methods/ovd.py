import re
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat

from reflectory.engine.episodes import graded_once
from reflectory.engine.resources import Resources
from reflectory.engine.trajectory import Trajectory
from reflectory.methods.grpo import Grpo
from reflectory.mining.writers import Brief, Writer, ask
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.wording import in_context, with_placeholders
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup
from reflectory.training.rescoring import as_if_sampled
from reflectory.training.rollouts import demonstrated


class Ovd(Grpo):
    """A teacher that only writes text grades each reply, and answers in place of the poor ones."""

    paper: ClassVar[str] = "arXiv:2601.21968"
    plays_episodes: ClassVar[bool] = False

    name: str = "ovd"
    teacher: Writer
    """A model, a teacher or an endpoint."""
    threshold: int = Field(default=7, ge=0, le=10)
    """A reply with a lower grade, from 0 to 9, is replaced."""
    replace_wrong: bool = True
    """Replace any wrong reply too."""
    grade_prompt: Annotated[str, with_placeholders("attempt")] = (
        "Problem: {question}\n\nAttempt:\n{attempt}\n\n"
        "Grade the attempt from 0 (worthless) to 9 (flawless). Reply with one digit."
    )
    """The request for a grade, with `{attempt}` and maybe `{question}`."""
    sampling: Brief = Brief(max_new_tokens=8)
    """Of the grade. The teacher's answers are sampled as the student's are."""
    kl: NonNegativeFloat = 0.001

    def objective(self, setup: Setup) -> Objective:
        return replace(super().objective(setup), reviews=(Substitute(self, setup.resources),))


def read_grade(reply: str) -> int | None:
    """Its first number, if that is one whole digit."""
    found = re.search(r"-?\d+(?:\.\d+)?", visible_reply(reply))
    return int(found[0]) if found and len(found[0]) == 1 else None


@dataclass(frozen=True)
class Substitute:
    settings: Ovd
    resources: Resources

    def __call__(self, step: Step, sampled: list[Trajectory]) -> list[Trajectory]:
        rows = self._rejected(step, sampled)
        requests = [sampled[row].request for row in rows]
        questions = [request.problem.question for request in requests]
        sampling, seed = step.training.sampling, step.seed("answers")
        replies = ask(self.settings.teacher, self.resources, questions, sampling, seed)
        answers = {
            row: demonstrated(step, request, replace(request.problem, solution=reply.text))
            for row, request, reply in zip(rows, requests, replies, strict=True)
            if not reply.truncated
        }
        substitutes = as_if_sampled(step, graded_once([*answers.values()]))
        step.log("replaced", len(answers) / len(sampled))
        return [*(dict(enumerate(sampled)) | dict(zip(answers, substitutes, strict=True))).values()]

    def _rejected(self, step: Step, sampled: list[Trajectory]) -> list[int]:
        own = self.settings
        passed = {n: t for n, t in enumerate(sampled) if t.reward == 1 or not own.replace_wrong}
        if own.threshold:
            asked = [
                in_context(own.grade_prompt, "attempt", t.text, question=t.request.problem.question)
                for t in passed.values()
            ]
            replies = ask(own.teacher, self.resources, asked, own.sampling, step.seed("grades"))
            grades = dict(zip(passed, (read_grade(reply.text) for reply in replies), strict=True))
            step.log("unreadable_grades", *(grade is None for grade in grades.values()))
            passed = {n: t for n, t in passed.items() if (grades[n] or 0) >= own.threshold}
        return [row for row in range(len(sampled)) if row not in passed]
