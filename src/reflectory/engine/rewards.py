"""Giving generated trajectories their rewards."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Protocol

from reflectory.engine import distributed
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.grading.graders import Grade, grade_replies


class Reward(Protocol):
    def __call__(self, trajectories: Sequence[Trajectory]) -> Sequence[Grade | None]:
        """A grade for each whole trajectory, or None for one that there is no way to grade."""


def grader_reward(trajectories: Sequence[Trajectory]) -> list[Grade | None]:
    """Each problem's own grader reads the last turn. A reply that was cut off earns nothing."""
    replies = [t.text if t.ending is Ending.STOPPED else None for t in trajectories]
    return grade_replies([t.request.problem for t in trajectories], replies)


def assign_rewards(
    trajectories: Sequence[Trajectory], reward: Reward = grader_reward
) -> list[Trajectory]:
    """Grade those that are finished, unless their environment has given a reward already.

    Every process must call it with the same trajectories.
    """
    rows = [
        row
        for row, t in enumerate(trajectories)
        if t.reward is None and t.ending is not Ending.PAUSED
    ]
    # Each is graded by one process only: a time limit could make two disagree about it.
    own = [trajectories[rows[index]] for index in distributed.rank_range(len(rows))]
    grades = chain(*distributed.run_on_every_rank(lambda: reward(own)))
    rewarded = list(trajectories)
    for row, grade in zip(rows, grades, strict=True):
        if grade:
            rewarded[row] = replace(rewarded[row], reward=grade.score, grading_fault=grade.fault)
    return [replace(t, text=transcript(t.dialogue)) if t.dialogue else t for t in rewarded]
