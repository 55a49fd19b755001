"""What the graders share that ask a model."""

import json
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from reflectory.endpoints import Endpoint, Reply
from reflectory.errors import ReflectoryError, suggest
from reflectory.settings import Settings, require_one_of
from reflectory.tasks.graders.base import Grade, Grader, Response, failed
from reflectory.tasks.graders.local_models import LocalModel, Unread, local_models
from reflectory.tasks.grading.judge import verdict_of
from reflectory.tasks.problems import Problem

VERDICT_TOKENS = 512
# A local judge gives its verdict at once. A hosted one may reason first.
AT_ONCE, AT_THE_END = " Answer yes or no.", " End your answer on one word: yes or no."


class Lacking(Exception):
    """A problem lacks something that its grader reads. The argument says what."""


class NamesModel(Settings):
    model: str | None = Field(default=None, min_length=1)
    """A model that runs on this machine: its name on the Hugging Face Hub, or its folder."""
    revision: str | None = None
    """The commit of the Hub model to use. Without one, the latest is taken."""

    @model_validator(mode="after")
    def _has_one_revision(self) -> Self:
        if not self.model:
            self.refuse_unused("without `model`", "revision")
        return self

    @property
    def local(self) -> LocalModel | None:
        return LocalModel.named(self.model, self.revision) if self.model else None


def models_of(grader: Grader) -> dict[str, LocalModel]:
    """Those that it runs on this machine, by their keys within it."""
    naming = ((start, block) for start, block in grader.blocks() if isinstance(block, NamesModel))
    return {f"{start}model": block.local for start, block in naming if block.local}


class Judge(NamesModel, Grader):
    """A grader that puts questions to a model, which answers yes or no."""

    endpoint: Endpoint | None = None
    """A hosted model that judges, in place of `model`."""
    max_new_tokens: int = Field(default=VERDICT_TOKENS, gt=0)
    """The most tokens in a hosted judge's answer, which must end on yes or no. If it is cut off
    before that, the judge is asked again with a higher limit."""

    @model_validator(mode="after")
    def _has_one_judge(self) -> Self:
        require_one_of(self, "model", "endpoint")
        if not self.endpoint:
            self.refuse_unused("without `endpoint`", "max_new_tokens")
        self.refuse_unused("on a judge. An `endpoint` has its own", "timeout_seconds")
        return self

    def require(self, problem: Problem) -> None:
        """Raise `Lacking` if it lacks something that this grader reads."""
        raise NotImplementedError

    def judge(self, responses: Sequence[Response]) -> list[Grade]:
        """Of replies to problems that lack nothing."""
        raise NotImplementedError

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if lack := self._lack(problem):
                asked = repr(problem.question[:60])
                raise ReflectoryError(f"{self.title} cannot grade the problem {asked}: {lack}")

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        """One odd row of a file that was too large to check must not end a long run."""
        lacks = [self._lack(response.problem) for response in responses]
        whole = [one for one, lack in zip(responses, lacks, strict=True) if not lack]
        found = iter(self.judge(whole) if whole else ())
        return [failed("error", lack.rstrip(".")) if lack else next(found) for lack in lacks]

    def _lack(self, problem: Problem) -> str | None:
        try:
            self.require(problem)
        except Lacking as lack:
            return str(lack)
        return None

    def ask(self, questions: Sequence[Sequence[str]]) -> list[list[float | Unread]]:
        """For each reply's questions, how sure the judge is of yes, from 0 to 1."""
        distinct = list(dict.fromkeys(question for own in questions for question in own))
        found = dict(zip(distinct, self._verdicts(distinct) if distinct else (), strict=True))
        return [[found[question] for question in own] for own in questions]

    def _verdicts(self, questions: Sequence[str]) -> list[float | Unread]:
        if self.local:
            return local_models().chances_of_yes(self.local, [q + AT_ONCE for q in questions])
        assert self.endpoint
        return hosted_verdicts(self.endpoint, questions, self.max_new_tokens)


def hosted_verdicts(judge: Endpoint, questions: Sequence[str], most: int) -> list[float | Unread]:
    answers = judge.write(
        [question + AT_THE_END for question in questions],
        usable=lambda answer: verdict_of(answer) is not None,
        max_tokens=most,
        temperature=0,
    )
    return list(map(_as_number, answers))


def _as_number(answer: Reply) -> float | Unread:
    if (agrees := verdict_of(answer)) is None:
        return Unread(answer.fault or "the judge did not end on yes or no")
    return float(agrees)


def cell(problem: Problem, column: str) -> Any:
    """What its row holds in this column, which is None if that is blank."""
    row = json.loads(problem.row or "{}")
    if column not in row:
        raise Lacking(f"it has no column '{column}'. {suggest(column, row)}")
    return None if row[column] in ("", "[]") else row[column]
