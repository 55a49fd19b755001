"""Several questions in turn, with one reward at the end that takes them all to be right.

It makes a long episode with a rare reward out of any data that has short answers.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from reflectory.settings import Settings
from reflectory.tasks.environments.interface import StepResult, Task, transcript
from reflectory.tasks.graders.answers import AnswerGrader
from reflectory.tasks.graders.base import Response
from reflectory.tasks.problems import Problem
from reflectory.tasks.worker import GradingFault

OPEN_BOOK = "open_book"  # the domain of those quizzes


class Quiz(Settings):
    """The `options` of the environment `quiz`."""

    questions: int = Field(default=5, ge=2)
    """The number of the source's problems that make one quiz."""
    review: bool = False
    """If true, the episode's last observation gives every question with its right answer."""
    open_book: float = Field(default=0, ge=0, lt=1)
    """The share of the training quizzes whose first message goes on, in a new line, with a right
    attempt at the whole quiz. They have the domain `open_book`, and can teach a model to use an
    earlier attempt."""

    def made_of(self, asked: Sequence[Problem], is_open: bool) -> Problem:
        first, answers = asked[0], [str(problem.answer) for problem in asked]
        # A small model finds an answer again far more surely if it is laid out as the chat is.
        review = "\n".join(f"user\n{p.question}\nassistant\n{p.answer}" for p in asked)
        observations = [*(p.question for p in asked[1:]), f"Review:\n{review}" * self.review]
        dialogue = tuple(text for turn in zip(answers, observations, strict=True) for text in turn)
        turns = [
            {"question": p.question, "answer": p.answer, "aliases": p.aliases, "then": then}
            for p, then in zip(asked, observations, strict=True)
        ]
        book = f"\n{transcript(dialogue[:-1])}" * is_open
        return replace(
            first,
            question=first.question + book,
            answer="",
            aliases=(),
            solution=transcript(dialogue),
            dialogue=dialogue,
            domain=OPEN_BOOK if is_open else first.domain,
            row=json.dumps({"grader": first.grader, "turns": turns}, ensure_ascii=False),
        )


class QuizEnv:
    def reset(self, task: Task) -> None:
        self.grader = AnswerGrader.model_validate_json(task["row"]["grader"] or "{}")
        self.turns, self.is_perfect = [*task["row"]["turns"]], True

    def step(self, action: str) -> StepResult:
        turn = self.turns.pop(0)
        asked = Problem(turn["question"], turn["answer"], aliases=tuple(turn["aliases"]))
        [grade] = self.grader.grade([Response(asked, action)])
        if grade.fault:
            raise GradingFault(grade.cause)
        self.is_perfect &= grade.correct
        is_over = not self.turns
        return StepResult(turn["then"], is_over, float(is_over and self.is_perfect))
