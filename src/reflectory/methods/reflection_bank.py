"""Reflections that the policy writes and a judge scores. The best are shown on like questions."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, PositiveInt

from reflectory.engine.generation.episodes import generate
from reflectory.engine.trajectory import POLICY, Ending, Request, Trajectory
from reflectory.mining.skills import states_answer
from reflectory.mining.verdicts import REPLY, YesOrNoJudge, about, mean_of_read
from reflectory.settings import Settings
from reflectory.tasks.bm25 import Index
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Step, rows_by_group


class ReflectionBank(Settings):
    """The `reflection` of `rubric_em`."""

    samples: int = Field(default=4, ge=2)
    """The number of reflections on one reply of each group. They form a group of their own."""
    max_new_tokens: PositiveInt = 64
    """The most tokens in a reflection. One that is cut off scores 0."""
    reflect_prompt: Annotated[str, with_placeholders("attempt")] = (
        "Task: {question}\n\nThis attempt scored {reward}:\n{attempt}\n\n"
        "In one or two sentences, give the lesson for tasks like this one."
    )
    """The prompt that asks for a reflection. It must contain `{attempt}`, and may contain
    `{question}` and `{reward}`."""
    judge_prompt: Annotated[str, with_placeholders("reflection")] = (
        REPLY + 'Would the lesson "{reflection}" lead to better replies on tasks like this one?'
    )
    """The question about a reflection. It must contain `{reflection}`, and may contain
    `{response}`, `{conversation}` or `{question}`."""
    prompt: Annotated[str, with_placeholders("question", "reflection")] = (
        "{question}\n\nA lesson from a similar task: {reflection}"
    )
    """The training prompt that shows a reflection. It must contain `{question}` and
    `{reflection}`."""
    size: int = Field(default=512, ge=0)
    """The number of questions, the latest, whose reflections are kept. With 0, none is shown."""

    def show(self, step: Step, requests: list[Request]) -> list[Request]:
        """A question gets its own reflection, or else that of the most similar one."""
        bank: dict[str, str] = dict(step.memory.get("reflections", []))  # by question
        known = [*bank]
        index = Index(known)

        def shown(request: Request) -> Request:
            question = request.problem.question
            for like in (
                [question] if question in bank else (known[n] for n in index.best(question, 1))
            ):
                context = in_context(self.prompt, "reflection", bank[like], question=question)
                return request.showing(POLICY, context)
            return request

        return [*map(shown, requests)]

    def reflect(
        self, judge: YesOrNoJudge, step: Step, replies: list[Trajectory]
    ) -> list[Trajectory]:
        """The replies, and then the groups of reflections."""
        groups, random = rows_by_group(t.request.group for t in replies), step.random("reflected")
        first = 1 + max(t.request.group for t in replies)
        chosen = [replies[int(random.choice(rows))] for rows in groups]
        on = [(t, first + n) for n, t in enumerate(chosen) for _ in range(self.samples)]
        sampling = step.training.sampling.model_copy(update={"max_new_tokens": self.max_new_tokens})
        made = generate(
            step.generator, [self._request(*one) for one in on], sampling, step.seed("reflections")
        )
        texts = [visible_reply(t.text).strip() * (t.ending is Ending.STOPPED) for t in made]
        questions = [
            [about(self.judge_prompt, t.request.problem, response=t.text, reflection=text)]
            * bool(text)
            for (t, _), text in zip(on, texts, strict=True)
        ]
        scores = [mean_of_read(own) if own else 0.0 for own in judge(questions)]
        step.log("reflection_score", *(score for score in scores if score is not None))
        for n, reply in enumerate(chosen):
            best = max(
                range(n * self.samples, (n + 1) * self.samples), key=lambda r: scores[r] or 0
            )
            if (scores[best] or 0) > 0.5:
                self._keep(step, reply.request.problem, texts[best])
        scored = zip(made, scores, strict=True)
        return [*replies, *(replace(t, reward=score) for t, score in scored if score is not None)]

    def _request(self, reply: Trajectory, group: int) -> Request:
        problem, reward = reply.request.problem, f"{reply.reward:g}"
        context = in_context(
            self.reflect_prompt, "attempt", reply.text, question=problem.question, reward=reward
        )
        return Request(Problem(problem.question, domain=problem.domain), group, {POLICY: context})

    def _keep(self, step: Step, problem: Problem, text: str) -> None:
        """A list keeps its order in a checkpoint. With the answer, a prompt would teach copying."""
        if self.size and not states_answer(problem.answer, text):
            others = [
                one for one in step.memory.get("reflections", []) if one[0] != problem.question
            ]
            step.memory["reflections"] = [*others, [problem.question, text]][-self.size :]
