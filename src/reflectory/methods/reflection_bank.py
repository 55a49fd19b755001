"""Reflections that the policy writes and a judge scores. The best are shown on like questions."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, PositiveInt

from reflectory.engine.generation.episodes import generate
from reflectory.engine.trajectory import POLICY, Ending, Request, Trajectory
from reflectory.mining.skills import gives_away
from reflectory.mining.verdicts import REPLY, JudgeModel, Question, about, mean_of_read
from reflectory.settings import Settings
from reflectory.tasks.bm25 import Index
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.turns import as_seen
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.messages import text_of
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Step, rows_by_group


class ReflectionBank(Settings):
    """The `reflection` of `rubric_em`."""

    samples: int = Field(default=4, ge=2)
    """The number of reflections on one reply of each group. They form a group of their own."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reflection, by default as many as in a reply. One that is cut off
    scores 0."""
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
    """The number of problems, the latest, whose reflections are kept. With 0, none is shown."""

    def show(self, step: Step, requests: list[Request]) -> list[Request]:
        """A problem gets its own reflection, or else that of the most similar one."""
        entries = step.memory.get(
            "reflections", []
        )  # each an id, a problem's text and a reflection
        own, index = {key: text for key, _, text in entries}, Index([one[1] for one in entries])

        def shown(request: Request) -> Request:
            problem = request.problem
            like = (entries[n][2] for n in index.best(_text_of(problem), 1))
            if not (text := own.get(problem.id) or next(like, None)):
                return request
            context = in_context(self.prompt, "reflection", text, question=problem.question)
            return request.showing(POLICY, context)

        return [*map(shown, requests)]

    def reflect(self, judge: JudgeModel, step: Step, replies: list[Trajectory]) -> list[Trajectory]:
        """Each group is followed by its reflections, so that every update has both kinds."""
        groups, random = rows_by_group(t.request.group for t in replies), step.random("reflected")
        first, size = 1 + max(t.request.group for t in replies), self.samples
        chosen = [replies[int(random.choice(rows))] for rows in groups]
        asked = [self._request(t, first + n) for n, t in enumerate(chosen) for _ in range(size)]
        limit = {"max_new_tokens": self.max_new_tokens or step.training.max_new_tokens}
        sampling = step.training.sampling.model_copy(update=limit)
        made = generate(step.generator, asked, sampling, step.seed("reflections"))
        verdicts = judge([self._questions(chosen[row // size], t) for row, t in enumerate(made)])
        scores = [mean_of_read(own) if own else 0.0 for own in verdicts]
        scored = [replace(t, reward=score) for t, score in zip(made, scores, strict=True)]
        trained = []
        for n, rows in enumerate(groups):
            own = [t for t in scored[n * size : (n + 1) * size] if t.reward is not None]
            step.log("reflection_score", *(t.reward or 0 for t in own))
            if good := [t for t in own if (t.reward or 0) > 0.5]:
                self._keep(step, chosen[n].request.problem, max(good, key=lambda t: t.reward or 0))
            trained += [*(replies[row] for row in rows), *own]
        return trained

    def _request(self, reply: Trajectory, group: int) -> Request:
        problem, reward = reply.request.problem, f"{reply.reward:g}"
        known = {"question": problem.question, "reward": reward}
        # An episode's last observation may give its answer.
        attempt = transcript(as_seen(reply.dialogue[:-1])) or reply.text
        context = in_context(self.reflect_prompt, "attempt", attempt, **known)
        asked = Problem(problem.question, domain=problem.domain, earlier=problem.earlier)
        return Request(asked, group, {POLICY: context})

    def _questions(self, reply: Trajectory, reflection: Trajectory) -> list[Question]:
        text, problem = visible_reply(reflection.text).strip(), reply.request.problem
        if not text or reflection.ending is not Ending.STOPPED:
            return []
        return [about(self.judge_prompt, problem, response=reply.text, reflection=text)]

    def _keep(self, step: Step, problem: Problem, reflection: Trajectory) -> None:
        """A list keeps its order in a checkpoint. With the answer, a prompt would teach copying."""
        text = visible_reply(reflection.text).strip()
        if self.size and not gives_away(problem, text):
            others = [one for one in step.memory.get("reflections", []) if one[0] != problem.id]
            entry = [problem.id, _text_of(problem), text]
            step.memory["reflections"] = [*others, entry][-self.size :]


def _text_of(problem: Problem) -> str:
    return "\n".join(text_of(one) for one in problem.messages if one["role"] == "user")
