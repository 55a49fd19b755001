"""Graders that compare a reply's final answer with the reference."""

import json
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from reflectory.endpoints import Endpoint, Reply
from reflectory.images.references import without_images
from reflectory.tasks.graders.base import Grade, Grader, Response, failed
from reflectory.tasks.grading import final_answer, matching, words
from reflectory.tasks.grading.choice_reader import letters_of, names_options
from reflectory.tasks.grading.equality import Equality, is_a_number
from reflectory.tasks.grading.judge import JUDGE_PROMPT, verdict_of
from reflectory.tasks.grading.ordering import asks_for_order
from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS, without_rounding_error
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import fill, with_placeholders
from reflectory.tasks.worker import GradingFault, GradingTimeout, worker_for

if TYPE_CHECKING:
    # Workers import these. Naming them here makes their code a dependency of the stages.
    from reflectory.tasks.grading import algebra, gym_scoring  # noqa: F401

ALGEBRA = "reflectory.tasks.grading.algebra:equal"
GYM = "reflectory.tasks.grading.gym_scoring:score"
MOST_WORDS = 15  # of a reference. No reply matches a longer one word for word.


class AnswerGrader(Grader):
    """These graders find a reply's final answer, and compare it with the reference."""

    name: Literal["auto", "numeric", "math", "choice", "exact", "f1", "reasoning_gym"] = "auto"
    """How the two are compared."""
    tolerance: float = Field(default=0, ge=0, lt=1)
    """How far a number may be from the reference and still be right, as a share of the
    reference. Only the `numeric` grader uses it."""

    @model_validator(mode="after")
    def _tolerance_applies(self) -> Self:
        if self.name != "numeric":
            self.refuse_unused("without `name: numeric`", "tolerance")
        return self

    @property
    def needs_answer(self) -> bool:
        return self.name != "reasoning_gym"

    @property
    def checks_reference(self) -> bool:
        return True

    @property
    def grades_final_answer(self) -> bool:
        return True

    def can_use(self, answer: str) -> bool:
        if answer.isdecimal() and len(answer) < 99 and self.name != "choice":
            return True
        match self.name:
            case "numeric":
                return is_a_number(answer)
            case "choice":
                return bool(letters_of(answer))
            case "auto" | "exact" if matching.structure_of(answer):
                return True
            case "auto" | "math":
                balanced = final_answer.boxed_answer(f"\\boxed{{{answer} }}") == answer
                is_prose = len(re.findall(r" [a-z]{2,}(?= )", answer)) > MOST_WORDS
                return len(answer) <= MAX_ANSWER_CHARACTERS and balanced and not is_prose
            case "exact" | "f1":
                return len(answer) <= MAX_ANSWER_CHARACTERS
        return True

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        return [self._grade(response.problem, response.visible) for response in responses]

    def _grade(self, problem: Problem, reply: str) -> Grade:
        try:
            if self.name == "reasoning_gym":
                return Grade(self._gym_score(problem, reply))
            answers = self._references(problem)
            return Grade(max(float(self._score(problem, answer, reply)) for answer in answers))
        except GradingFault as fault:
            return failed("timeout" if isinstance(fault, GradingTimeout) else "error", str(fault))

    def _references(self, problem: Problem) -> list[str]:
        """Any of them will do. But several letters are all to be chosen, and so are one."""
        answers = [problem.answer or "", *problem.aliases]
        are_letters = all(re.fullmatch(r"\(?[A-J]\)?", answer) for answer in answers)
        return [", ".join(answers)] if are_letters and self.name in ("auto", "choice") else answers

    def _score(self, problem: Problem, answer: str, reply: str) -> float:
        question = without_images(problem.question)
        if self.name == "choice" or (self.name == "auto" and names_options(answer, question)):
            return matching.chooses(letters_of(answer), reply, question)
        if self.name in ("auto", "exact") and (structure := matching.structure_of(answer)):
            return matching.holds_structure(structure, reply)
        if self.name in ("exact", "f1"):
            compare = words.f1 if self.name == "f1" else matching.has_same_words
            return matching.says(answer, reply, question, compare)
        is_ordered = not answer.isalnum() and asks_for_order(question, answer)
        same = Equality(self._algebra, Fraction(str(self.tolerance)), is_ordered)
        return matching.equals(answer, reply, question, same)

    def _algebra(self, answer: str, given: str) -> bool:
        return self.name != "numeric" and _equal_by_algebra(answer, given, self.timeout_seconds)

    def _gym_score(self, problem: Problem, reply: str) -> float:
        given, row = final_answer.final_text(reply, problem.question), problem.row or "{}"
        score = worker_for(GYM).call(self.timeout_seconds, final_answer=given, row=json.loads(row))
        if not isinstance(score, int | float) or not 0 <= without_rounding_error(score) <= 1:
            raise GradingFault(f"the task scored it {score!r:.60}, not from 0 to 1")
        return float(without_rounding_error(score))


class AnswerJudge(Grader):
    """A hosted model says whether a reply's final answer agrees with the reference."""

    name: Literal["judge"] = "judge"
    """You can leave it out if you set `endpoint`."""
    endpoint: Endpoint
    """The hosted model that judges each reply."""
    prompt: Annotated[str, with_placeholders("response")] = JUDGE_PROMPT
    """The prompt that the judge is given. It must contain `{response}`, and may contain
    `{question}` and `{answer}`."""
    max_new_tokens: int = Field(default=512, gt=0)
    """The most tokens in the judge's reply, which must end on yes or no. If the reply is cut off
    before its verdict, the judge is asked again with a higher limit."""

    @property
    def needs_answer(self) -> bool:
        return "{answer}" in self.prompt

    @property
    def grades_final_answer(self) -> bool:
        return True

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        asked = [
            fill(self.prompt, question=p.question, answer=p.answer or "", response=reply)
            for p, reply in ((response.problem, response.visible) for response in responses)
        ]
        verdicts = self.endpoint.write(
            asked,
            usable=lambda verdict: verdict_of(verdict) is not None,
            max_tokens=self.max_new_tokens,
            temperature=0,
        )
        return list(map(_judged, verdicts))


@lru_cache(maxsize=4096)
def _equal_by_algebra(answer: str, given: str, seconds: float) -> bool:
    return bool(worker_for(ALGEBRA, only_computes=True).call(seconds, answer=answer, given=given))


def _judged(verdict: Reply) -> Grade:
    if (agrees := verdict_of(verdict)) is None:
        return failed("error", verdict.fault or "the judge did not end on yes or no")
    return Grade(float(agrees))
