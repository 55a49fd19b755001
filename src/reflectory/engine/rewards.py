"""Giving generated trajectories their rewards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from typing import Protocol

from reflectory.engine import distributed
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.grading.graders import GRADE_INSTEAD, Grade, grade_replies
from reflectory.tasks.problems import Problem


class Reward(Protocol):
    """Grades a batch of whole trajectories: `grader_reward`, or a user's `FunctionReward`."""

    def __call__(self, trajectories: Sequence[Trajectory]) -> Sequence[Grade | None]:
        """A grade for each trajectory, or None for one whose problem has no answer."""


def grader_reward(trajectories: Sequence[Trajectory]) -> list[Grade | None]:
    """Each problem's own grader reads the last turn. A reply that was cut off earns nothing."""
    replies = [t.text if t.ending is Ending.STOPPED else None for t in trajectories]
    return grade_replies([t.request.problem for t in trajectories], replies)


# Methods, miners and validation all grade replies, so the reward is set around a whole run.
_REWARD: ContextVar[Reward] = ContextVar("reward", default=grader_reward)


@contextmanager
def using_reward(reward: Reward | None) -> Iterator[None]:
    """Within the block, this reward grades every reply. With None, the problems' graders do."""

    def grade_text(problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        """For replies that have no tokens here, such as an endpoint's."""
        pairs = zip(problems, responses, strict=True)
        grades = _REWARD.get()([Trajectory(Request(problem), text=text) for problem, text in pairs])
        return [grade or Grade(0.0) for grade in grades]

    earlier_reward = _REWARD.set(reward or grader_reward)
    earlier_grading = GRADE_INSTEAD.set(grade_text if reward else None)
    try:
        yield
    finally:
        GRADE_INSTEAD.reset(earlier_grading)
        _REWARD.reset(earlier_reward)


def assign_rewards(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Grade those that are finished, unless their environment has given a reward already.

    Every process must call it with the same trajectories.
    """
    rows = [
        row
        for row, t in enumerate(trajectories)
        if (t.reward is None and t.ending is not Ending.PAUSED) or _is_cut_off_episode(t)
    ]
    # Each is graded by one process only: a time limit could make two disagree about it.
    own = [trajectories[rows[index]] for index in distributed.rank_range(len(rows))]
    grades = chain(*distributed.run_on_every_rank(lambda: _REWARD.get()(own)))
    rewarded = list(trajectories)
    for row, grade in zip(rows, grades, strict=True):
        if grade and _is_cut_off_episode(rewarded[row]):
            # It earns nothing. A penalty still holds, or never finishing would be a way round it.
            grade = replace(grade, score=min(grade.score, 0.0), verdict=False)
        if grade:
            rewarded[row] = replace(
                rewarded[row],
                reward=grade.score,
                reward_parts=grade.parts,
                verdict=grade.verdict,
                grading_fault=grade.fault,
            )
    return [replace(t, text=transcript(t.dialogue)) if t.dialogue else t for t in rewarded]


def _is_cut_off_episode(trajectory: Trajectory) -> bool:
    """Its reward of 0 is not the environment's verdict, since the environment never saw its end."""
    is_episode = bool(trajectory.dialogue)
    return is_episode and trajectory.ending is Ending.TRUNCATED and trajectory.reward == 0
