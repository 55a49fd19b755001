import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat

from reflectory.endpoints import Reply
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import Scores, View
from reflectory.engine.trajectory import TEACHER, Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.grpo import Grpo
from reflectory.mining.writers import ShortSampling, TextGenerator, ask
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Step, as_if_sampled
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrated

ENOUGH_TO_TELL = 8  # replies in a step, none with a grade, show that the teacher gives none
_GRADE_LINE = re.compile(r"^(?:.*:)?[ *`]*([0-9])(?: *(?:/|out of) *9)?[ *`.]*$", re.MULTILINE)


class Ovd(Grpo):
    """A teacher that only writes text grades each reply, and answers in place of the poor ones."""

    paper: ClassVar[str] = "arXiv:2601.21968"
    plays_episodes: ClassVar[bool] = False

    name: str = "ovd"
    teacher: TextGenerator
    """A model, a teacher or an endpoint."""
    threshold: int = Field(default=7, ge=0, le=10)
    """A reply with a lower grade, from 0 to 9, is replaced."""
    replace_wrong: bool = False
    """Also replace every wrong reply, whatever its grade."""
    grade_prompt: Annotated[str, with_placeholders("attempt")] = (
        "Problem: {question}\n\nAttempt:\n{attempt}\n\n"
        "Grade the attempt from 0 (worthless) to 9 (flawless). Reply with one digit."
    )
    """The request for a grade, with `{attempt}` and maybe `{question}`."""
    grade_opening: str = "My grade is "
    """The start of a model's reply to it. The grade is the likeliest digit after these words."""
    sampling: ShortSampling = ShortSampling()
    """Of an endpoint's grade."""
    teacher_temperature: NonNegativeFloat = 0.8
    """Of the teacher's answers."""
    kl: NonNegativeFloat = 0.001

    def objective(self, setup: Setup) -> Objective:
        return replace(super().objective(setup), reviews=(Substitute(self, setup.resources),))


def read_grade(reply: str) -> int | None:
    """The one digit that stands on a line of its own, perhaps after a label or before the scale."""
    grades = {*_GRADE_LINE.findall(visible_reply(reply))}
    return int(grades.pop()) if len(grades) == 1 else None


def likeliest_digits(
    teacher: LanguageModel, asked: Sequence[Request], opening: str, micro_batch_tokens: int
) -> list[int]:
    """The reply is begun for the teacher, so that one that thinks first has no need of room."""
    chat = teacher.chat
    # Encoded together, since a space may or may not be part of the digit's token.
    spelt = [chat.encode(f"{opening}{digit}") for digit in range(10)]
    lead, digits = [*chat.closing([]), *spelt[0][:-1]], [tokens[-1] for tokens in spelt]
    begun = [Trajectory(request).extended(lead, Author.HISTORY) for request in asked]
    replies = [reply.extended(digits[:1], Author.DEMONSTRATION) for reply in begun]
    scores = Scores(View(teacher, TEACHER), replies, teacher, 1, micro_batch_tokens)
    [logprobs] = scores.share.map(
        lambda at: [scores.at(at).logprobs[:, digits]], scores.vocabulary_size
    )
    return logprobs.argmax(-1).tolist()


@dataclass(frozen=True)
class Substitute:
    settings: Ovd
    resources: Resources

    def __call__(self, step: Step, sampled: list[Trajectory]) -> list[Trajectory]:
        rows = self._rejected(step, sampled)
        requests = [sampled[row].request for row in rows]
        questions = [request.problem.question for request in requests]
        own, seed = self.settings, step.seed("answers")
        sampling = step.training.sampling.model_copy(
            update={"temperature": own.teacher_temperature}
        )
        replies = ask(own.teacher, self.resources, questions, sampling, seed)
        answers = {
            row: demonstrated(step, request, replace(request.problem, solution=reply.text))
            for row, request, reply in zip(rows, requests, replies, strict=True)
            if not reply.truncated
        }
        substitutes = as_if_sampled(step, assign_rewards([*answers.values()]))
        step.log("replaced", len(answers) / len(sampled))
        return [*(dict(enumerate(sampled)) | dict(zip(answers, substitutes, strict=True))).values()]

    def _rejected(self, step: Step, sampled: list[Trajectory]) -> list[int]:
        own = self.settings
        passed = {n: t for n, t in enumerate(sampled) if t.correct or not own.replace_wrong}
        if own.threshold and passed:
            grades = dict(zip(passed, self._grades(step, [*passed.values()]), strict=True))
            step.log("unreadable_grades", *(grade is None for grade in grades.values()))
            poor = [n for n, grade in grades.items() if grade is not None and grade < own.threshold]
            passed = {n: t for n, t in passed.items() if n not in poor}
        return [row for row in range(len(sampled)) if row not in passed]

    def _grades(self, step: Step, attempts: list[Trajectory]) -> Sequence[int | None]:
        own = self.settings
        messages = [
            in_context(own.grade_prompt, "attempt", t.text, question=t.request.problem.question)
            for t in attempts
        ]
        if isinstance(own.teacher, str):
            pairs = zip(attempts, messages, strict=True)
            asked = [t.request.showing(TEACHER, message) for t, message in pairs]
            teacher, budget = self.resources.model(own.teacher), step.training.micro_batch_tokens
            return likeliest_digits(teacher, asked, own.grade_opening, budget)

        def has_grade(reply: Reply) -> bool:
            return read_grade(reply.text) is not None

        seed = step.seed("grades")
        replies = ask(own.teacher, self.resources, messages, own.sampling, seed, has_grade)
        if len(replies) >= ENOUGH_TO_TELL and not any(map(has_grade, replies)):
            raise ReflectoryError(
                f"None of {own.teacher.name}'s {len(replies)} replies in this step is a grade from "
                f"0 to 9. The first is {replies[0].text[:80]!r}. Make `grade_prompt` ask for the "
                "digit alone, or raise `sampling.max_new_tokens`."
            )
        return [read_grade(reply.text) for reply in replies]
