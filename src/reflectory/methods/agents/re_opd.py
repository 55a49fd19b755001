"""ReOPD: on-policy distillation after a replayed prefix (arXiv:2607.04763).

    P(t) is proportional to turn_decay^t, over all stored turns       `turn_probabilities`
    y    ~ p_old(. | the teacher's stored history before turn t)      `ReOpd.sample_turns`
    A    = ln q(y) - ln p_old(y)                                      `teacher_log_ratios`
    loss = mean over all tokens of PPO's loss, with the advantage A   `sampled_opd_term`

q is the teacher, and p_old is the student when it sampled. The student writes the tokens y of turn
t alone, and the environment never executes them.
"""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from reflectory.engine.generation.episodes import append_turns, encode_prompts, propose
from reflectory.engine.scorer import Detail, View
from reflectory.engine.trajectory import TEACHER, Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import BASIC, ON_WRITTEN_TOKENS, Hook, Method
from reflectory.mining.traces import TracesName, read_attempts
from reflectory.settings import ScorerName
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step
from reflectory.training.losses.distillation import one_teacher, sampled_opd_term
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts, log_and_drop_faults


class ReOpd(Method):
    """ReOPD distils on single turns after a teacher's stored history, with no environment."""

    paper: ClassVar[str] = "arXiv:2607.04763"
    teacher_detail: ClassVar[Detail] = Detail.SAMPLED
    offers: ClassVar[frozenset[Hook]] = BASIC - {Hook.PROMPTS} | ON_WRITTEN_TOKENS | {Hook.TEACHER}

    name: str = "re_opd"
    teacher: ScorerName
    """The model that scores the student's tokens."""
    traces: TracesName
    """The entry of `traces` that holds the teacher's episodes."""
    turn_decay: float = Field(default=0.6, gt=0, le=1)
    """The paper's kappa. Turn t of a stored episode is chosen in proportion to this value to the
    power t."""
    rollouts: PositiveInt = 4
    """The number of replies that are sampled for each chosen turn."""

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
        teacher_of = one_teacher(teacher)
        term = partial(sampled_opd_term, teacher_of=teacher_of)
        turns = [len(history) // 2 for _, history in pool]
        source = partial(self.sample_turns, pool, turn_probabilities(turns, self.turn_decay))
        return Objective(
            setup.problems, (term,), self.rollouts, source=source, teacher_of=teacher_of
        )

    def sample_turns(
        self,
        pool: Sequence[tuple[Problem, tuple[str, ...]]],  # each with the dialogue before one turn
        probabilities: NDArray[np.float64],
        step: Step,
        rollouts: Rollouts,
    ) -> list[Trajectory]:
        policy, sampling, starts = step.policy, step.training.sampling, []
        count = step.training.prompts_per_step
        picks = step.random("turns").choice(len(pool), count, p=probabilities)
        for group, (problem, history) in enumerate(pool[pick] for pick in picks):
            [start] = encode_prompts(policy, [Request(problem, group)], sampling.max_new_tokens)
            starts += [append_turns(start, policy.chat, history, Author.HISTORY)] * self.rollouts
        turns = propose(step.generator, starts, sampling, step.seed("rollouts"))
        return log_and_drop_faults(step, turns)


def turn_probabilities(turns: Sequence[int], decay: float) -> NDArray[np.float64]:
    """The probability of choosing each stored turn, from its number within its episode."""
    weights = np.array([decay**turn for turn in turns])
    return np.asarray(weights / weights.sum())
