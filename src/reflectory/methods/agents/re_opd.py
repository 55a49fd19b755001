from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from reflectory.engine.generation.episodes import append_turns, encode_prompts, propose
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import TEACHER, Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import BASIC, ON_WRITTEN_TOKENS, Hook, Method
from reflectory.mining.traces import TracesName, read_attempts
from reflectory.settings import ScorerName
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step
from reflectory.training.losses.distillation import always, sampled_opd
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts, logged


class ReOpd(Method):
    """Distil on single turns that follow a teacher's stored history, with no environment."""

    paper: ClassVar[str] = "arXiv:2607.04763"
    offers: ClassVar[frozenset[Hook]] = BASIC - {Hook.PROMPTS} | ON_WRITTEN_TOKENS | {Hook.TEACHER}

    name: str = "re_opd"
    teacher: ScorerName
    """The model that scores the student."""
    traces: TracesName
    """That model's episodes."""
    turn_decay: float = Field(default=0.6, gt=0, le=1)
    """The paper's kappa: turn t is drawn in proportion to its t-th power."""
    rollouts: PositiveInt = 4
    """Replies for each turn that is drawn."""

    def objective(self, setup: Setup) -> Objective:
        problems = {problem.id: problem for problem in setup.problems}
        pool = [
            (problems[episode.problem_id], episode.dialogue[:place])
            for episode in read_attempts(setup.resources.folder(self.traces))
            if episode.problem_id in problems
            for place in range(0, len(episode.dialogue), 2)
        ]
        if not pool:
            raise ReflectoryError(
                f"'{self.traces}' has no episode of this arm's training problems."
            )
        teacher = View(setup.resources.model(self.teacher), TEACHER)
        term = sampled_opd(teacher_of := always(teacher))
        source = ReplayedTurns(pool, self.turn_decay, self.rollouts)
        return Objective(
            setup.problems, (term,), self.rollouts, source=source, teacher_of=teacher_of
        )


@dataclass(frozen=True)
class ReplayedTurns:
    pool: Sequence[tuple[Problem, tuple[str, ...]]]  # each with the dialogue before one turn
    decay: float
    rollouts: int

    @cached_property
    def chances(self) -> NDArray[np.float64]:
        weights = np.array([self.decay ** (len(history) // 2) for _, history in self.pool])
        return np.asarray(weights / weights.sum())

    def __call__(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        policy, sampling, starts = step.policy, step.training.sampling, []
        picks = step.random("turns").choice(
            len(self.pool), step.training.prompts_per_step, p=self.chances
        )
        for group, (problem, history) in enumerate(self.pool[pick] for pick in picks):
            [start] = encode_prompts(policy, [Request(problem, group)], sampling.max_new_tokens)
            starts += [append_turns(start, policy.chat, history, Author.HISTORY)] * self.rollouts
        return logged(step, propose(step.generator, starts, sampling, step.seed("rollouts")))
