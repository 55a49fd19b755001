"""DSWorld: a world model that learns from criticism, for costly tools (arXiv:2607.15901).

    fine-tune a world model on transitions                               `LearnsWorld.lessons`
    it predicts n times, and once more in view of each one's criticism   `DsWorld.predict_twice`
    R = the mean of whether its end, score, words and keywords agree     `parts_of`
    GRPO on the world model, with all 2n predictions in one group        `DsWorld.reflecting`
    GRPO on the policy, with only `simulated_tools` predicted            `DsWorld.is_real`

R is a prediction's reward, and n is `predictions`.
"""

import json
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import PositiveInt

from reflectory.engine.generation.episodes import fits
from reflectory.engine.trajectory import POLICY, Ending, Request, Trajectory
from reflectory.errors import ReflectoryError, suggest
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.simulated import InASimulator
from reflectory.mining.transitions import Transition
from reflectory.tasks.environments.interface import StepResult
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.grading import words
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.rollouts import Rollouts
from reflectory.training.settings import Training


class DsWorld(InASimulator):
    """DSWorld improves a world model by RL on criticism, and lets it answer for costly tools."""

    paper: ClassVar[str] = "arXiv:2607.15901"

    name: str = "ds_world"
    simulated_tools: tuple[str, ...] = ()
    """The tools that are too costly to run. A turn that calls none of them goes to the real
    environment, which never hears of the other turns. By default, every turn is simulated."""
    reflection_training: Training | None = Training(steps=20, learning_rate=1e-6)
    """The training settings of the world model's RL. With null, it is left out."""
    predictions: PositiveInt = 4
    """The number of first predictions for each transition. Each is followed by a second."""
    retry_prompt: Annotated[str, with_placeholders("question", "criticism")] = (
        "{question}\n\nAn earlier prediction was:\n{prediction}\nWrong in it: {criticism}"
    )
    """The prompt of a second prediction. It must contain `{question}` and `{criticism}`, and may
    contain `{prediction}`."""

    def is_real(self, tools: set[str]) -> bool:
        return bool(self.simulated_tools) and tools.isdisjoint(self.simulated_tools)

    def world_phases(self) -> list[Phase]:
        own = self.reflection_training
        return [self.world_phase(), *([Phase(self.name, self.reflecting, own)] if own else [])]

    def lessons(self, setup: Setup) -> list[Problem]:
        offered = {
            t["function"]["name"] for p in setup.problems for t in json.loads(p.tools or "[]")
        }
        for name in sorted({*self.simulated_tools} - offered):
            raise ReflectoryError(
                f"simulated_tools: there is no '{name}'. {suggest(name, offered)}"
            )
        rewards = {leaf.name for p in setup.problems for leaf in grader_of(p).leaves()}
        if self.simulated_tools and "environment" in rewards:
            raise ReflectoryError(
                "simulated_tools: this environment scores a whole episode, and would never hear of "
                "the simulated calls. Leave the key out, so that the score is predicted too."
            )
        return super().lessons(setup)

    def reflecting(self, setup: Setup) -> Objective:
        room = (self.reflection_training or self.world_training).max_new_tokens
        cases = [(replace(self.lesson(case), answer=""), case[1]) for case in self.learnable(setup)]
        truths = {
            asked: one for asked, one in cases if fits(setup.policy, Request(asked), 2 * room + 64)
        }
        grpo = Grpo.objective(self, setup.on([*truths]))
        source = partial(self.predict_twice, truths)
        return replace(grpo, rollouts=self.predictions, source=source)

    def predict_twice(
        self, truths: dict[Problem, Transition], step: Step, rollouts: Rollouts
    ) -> list[Trajectory]:
        def judged(requests: list[Request], number: int) -> list[Trajectory]:
            made = []
            for t in rollouts.generate(requests, number):
                read = self.read(t.text) if t.ending is Ending.STOPPED else None
                parts = parts_of(read, truths[t.request.problem])
                made.append(replace(t, reward=fmean(parts.values()), notes=parts))
            step.log(f"prediction/{('first', 'second')[number]}", *(t.reward or 0 for t in made))
            return made

        first = judged(rollouts.choose_prompts(), 0)
        second = judged([self.retry(t, truths[t.request.problem]) for t in first], 1)
        return first + second

    def retry(self, first: Trajectory, truth: Transition) -> Request:
        """The criticism names the parts that were wrong, and the words that were missed."""
        missed = [word for word in truth.observation.split() if word not in first.text.split()]
        wrong = [name for name, value in first.notes.items() if value < 1]
        criticism = " ".join([*wrong, *dict.fromkeys(missed)]) or "nothing"
        told = {"question": first.request.problem.question, "prediction": first.text}
        return first.request.showing(
            POLICY, in_context(self.retry_prompt, "criticism", criticism, **told)
        )


def parts_of(predicted: StepResult | None, truth: Transition) -> dict[str, float]:
    if not predicted:
        return dict.fromkeys(("end", "score", "output", "keywords"), 0)
    is_same = predicted.observation.split() == truth.observation.split()
    return {
        "end": predicted.done == truth.is_done,
        "score": max(1 - ((predicted.reward or 0) - (truth.reward or 0)) ** 2, 0),
        "output": is_same,
        "keywords": is_same or words.f1(truth.observation, predicted.observation),
    }
