"""DreamGym: GRPO inside a learnt environment, on tasks that it varies itself (arXiv:2511.03773).

    fine-tune a world model on transitions, with similar ones in view   `DreamGym.lessons`
    GRPO, with the world model in place of the environment              `InASimulator.play`
    value of a task = the population variance of its group's rewards    `values_of`
    the world model writes a variation of the most valuable task        `DreamGym.vary`

A transition is one turn of a real episode: what came before, the action, and what came of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import pvariance
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt

from reflectory.engine.generation.episodes import fits
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.methods.simulated import InASimulator
from reflectory.methods.world_model import Similar, WorldModel
from reflectory.mining.new_problems import reserved_in
from reflectory.mining.writers import generate_replies
from reflectory.tasks.bm25 import Index
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import fill, with_placeholders
from reflectory.training.batch import Step, rows_by_group
from reflectory.training.objective import Objective, Setup

KEPT = 64  # the newest variations


class DreamGym(InASimulator):
    """DreamGym learns a world model from traced episodes, and runs GRPO inside it."""

    paper: ClassVar[str] = "arXiv:2511.03773"

    name: str = "dream_gym"
    examples: NonNegativeInt = 3
    """How many similar real transitions, of other problems, the world model is shown."""
    variations: float = Field(default=0.3, ge=0, lt=1)
    """The share of the prompts that are variations, once there are any. Only a task that is all in
    its question is varied, and so none that has a reference, a seed or an image."""
    variation_prompt: Annotated[str, with_placeholders("question")] = (
        "{question}\n\nWrite another task like this one."
    )
    """The prompt that asks for a variation. It must contain `{question}`."""

    @property
    def makes_problems(self) -> bool:
        return self.variations > 0

    def lessons(self, setup: Setup) -> list[Problem]:
        """The world model also learns to answer a task with the one that is most like it."""
        similar, cases = Similar(self, self.learnable(setup), self.examples), self.learnable(setup)
        lessons = [self.lesson((p, t), similar(p, t.history, t.action)) for p, t in cases]
        tasks = [*dict.fromkeys(p.question for p, _ in cases if self.variations and can_vary(p))]
        index = Index(tasks)
        return lessons + [
            Problem(fill(self.variation_prompt, question=task), solution=other)
            for task in tasks
            for other in [tasks[n] for n in index.best(task, 2) if tasks[n] != task][:1]
        ]

    def world(self, setup: Setup) -> WorldModel:
        similar = Similar(self, self.learnable(setup), self.examples)
        return replace(super().world(setup), examples_for=similar)

    def objective(self, setup: Setup) -> Objective:
        plain, by_id = super().objective(setup), {problem.id: problem for problem in setup.problems}
        if not self.variations:
            return plain
        vary = partial(self.vary, super().world(setup), reserved_in(setup.resources))
        return replace(plain, guides=(partial(self.mixed, by_id),), reviews=(vary,))

    def mixed(
        self, by_id: dict[str, Problem], step: Step, requests: list[Request]
    ) -> list[Request]:
        def chosen(request: Request) -> Problem:
            kept, random = step.memory.get("variations"), step.random("varied", request.group)
            if not kept or random.random() >= self.variations:
                return request.problem
            key, question = kept[random.integers(len(kept))]
            return replace(by_id[key], question=question, solution=None, dialogue=())

        return [replace(request, problem=chosen(request)) for request in requests]

    def vary(
        self, world: WorldModel, tested: TestProblems, step: Step, episodes: list[Trajectory]
    ) -> list[Trajectory]:
        kept = step.memory.setdefault("variations", [])
        varied = {question for _, question in kept}
        values = [
            (v, p) for v, p in values_of(episodes) if can_vary(p) and p.question not in varied
        ]
        value, best = max(values, key=lambda one: one[0], default=(0, None))
        asked = [fill(self.variation_prompt, question=best.question if best else "")]
        room = 2 * world.model.chat.count_tokens(asked[0])
        if value and best and fits(world.model, Request(Problem(asked[0])), room):
            sampling = step.training.sampling.model_copy(update={"max_new_tokens": room})
            [new] = generate_replies(
                LocalGenerator(world.model), asked, sampling, step.seed("vary")
            )
            text = visible_reply(new.text).strip()
            is_new = text not in ("", best.question, *varied) and not new.truncated
            if is_new and not tested.objection_to(replace(best, question=text)):
                kept[:] = [*kept, [best.id, text]][-KEPT:]
        step.log("variations", len(kept))
        return episodes


def values_of(episodes: Sequence[Trajectory]) -> list[tuple[float, Problem]]:
    groups = (
        [episodes[n] for n in rows] for rows in rows_by_group(t.request.group for t in episodes)
    )
    return [(pvariance([t.reward or 0 for t in own]), own[0].request.problem) for own in groups]


def can_vary(problem: Problem) -> bool:
    return not (problem.answer or problem.seed is not None or problem.images)
