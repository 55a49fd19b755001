"""Directional stimulus prompting: hints that are trained for a frozen model (arXiv:2302.11520).

    stage 1: imitate mined skills as hints                          `DirectionalStimulus.lessons`
    z    ~ p(. | x), a hint                                         `DirectionalStimulus.hinted`
    R(z) = the mean grade of the reader's replies to x and z        `DirectionalStimulus.hinted`
    loss = GRPO's for R, with a KL penalty, on the hint's tokens    `Grpo.loss_term`

p is the policy and x is the question. The reader is never trained. A test runs both models.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.methods.asking import BARE, Ask, Writer, writer_of
from reflectory.methods.base import BASIC, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import imitating
from reflectory.methods.strategies.hinting import Hinting, Hints
from reflectory.mining.skills import gives_away, read_skills
from reflectory.settings import Names
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.rollouts import Rollouts, log_and_drop_faults
from reflectory.training.settings import Training


class DirectionalStimulus(Hints, Grpo):
    """This trains a small model to write the hints with which a frozen model answers best."""

    paper: ClassVar[str] = "arXiv:2302.11520"
    offers: ClassVar[frozenset[Hook]] = BASIC
    plays_episodes: ClassVar[bool] = False

    name: str = "directional_stimulus"
    skills: Annotated[str | None, Names("skills")] = None
    """The entry of `mined`, of kind `skills`, whose skills are first imitated as hints."""
    imitation_training: Training = Training(steps=20, learning_rate=1e-5)
    """The training settings of that first stage."""
    replies: PositiveInt = 4
    """The number of replies that the reader writes for each hint."""
    sampling: Sampling = Sampling(temperature=0.7, max_new_tokens=512)
    """How the reader's replies are sampled in training. `max_new_tokens` of `training` limits the
    hint. Give the reader as many tokens as in a test, or hints are paid for making it brief."""
    kl: NonNegativeFloat = 0.01

    @property
    def answers_by(self) -> Hinting:
        return Hinting(**{key: getattr(self, key) for key in Hints.model_fields})

    def phases(self, training: Training) -> list[Phase]:
        first = Phase("sft", lambda s: imitating(self.lessons(s), s), self.imitation_training)
        return [first] * bool(self.skills) + super().phases(training)

    def lessons(self, setup: Setup) -> list[Problem]:
        skills = read_skills(setup.resources.folder(str(self.skills)))
        asked = ((Ask(p, self.hint_prompt).shown(), skills.get(p.id, ())) for p in setup.problems)
        return [replace(problem, solution=text) for problem, own in asked for text in own]

    def objective(self, setup: Setup) -> Objective:
        read = writer_of(self.reader, setup.resources)
        return replace(super().objective(setup), source=partial(self.hinted, read))

    def hinted(self, read: Writer, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        requests = rollouts.choose_prompts()
        asked = [Request(Ask(r.problem, self.hint_prompt).shown(), r.group) for r in requests]
        hints, asks = rollouts.generate(asked), list[Ask]()
        for problem, hint in zip((r.problem for r in requests), hints, strict=True):
            text = visible_reply(hint.text).strip() * (hint.ending is Ending.STOPPED)
            step.log("hint_states_answer", gives_away(problem, text))
            asks += [Ask(problem, self.prompt if text else BARE, {"hint": text})] * self.replies
        made = zip(read(asks, self.sampling, step.seed("reader"), None), asks, strict=True)
        graded = assign_rewards([replace(t, request=Request(ask.problem)) for t, ask in made])
        step.log("reader_truncated", *(t.ending is Ending.TRUNCATED for t in graded))
        each = (graded[row : row + self.replies] for row in range(0, len(graded), self.replies))
        return log_and_drop_faults(step, [*map(_credited, hints, each)])


def _credited(hint: Trajectory, replies: list[Trajectory]) -> Trajectory:
    if not (rewards := [t.reward or 0 for t in replies if not t.grading_fault]):
        return replace(hint, grading_fault=replies[0].grading_fault)
    return replace(hint, reward=fmean(rewards))
