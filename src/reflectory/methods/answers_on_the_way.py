"""Grading the answers that a reply gives before its last, for rewards that depend on them."""

from collections.abc import Sequence

from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.mining.writers import in_one_process
from reflectory.tasks.graders.dispatch import grade, grader_of
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step
from reflectory.training.losses.advantages import with_parts


def require_right_or_wrong(problems: Sequence[Problem], needed_by: str) -> None:
    for grader in (grader_of(p) for p in problems if grader_of(p).headline != "accuracy"):
        raise ReflectoryError(
            f"{grader.title} gives a score, and {needed_by} needs answers that are right or wrong."
        )


def with_own_parts(step: Step, reply: Trajectory, **parts: tuple[float, float]) -> Trajectory:
    """They replace the point for a right answer. Whatever else a sum of rewards pays is kept."""
    if reply.reward_parts:
        parts["other_rewards"] = 1, (reply.reward or 0) - reply.correct
    return with_parts(step, reply, **parts)


def are_right(replies: Sequence[Trajectory], parts: Sequence[Sequence[str]]) -> list[list[bool]]:
    """For each reply's parts. One that cannot be graded is taken to be as right as its reply."""
    keys = [
        [(t.request.problem, text) for text in own] for t, own in zip(replies, parts, strict=True)
    ]
    asked = [*dict.fromkeys(key for own in keys for key in own)]
    # Only one process grades, since a time limit could make two disagree.
    made = in_one_process(lambda: grade([p for p, _ in asked], [text for _, text in asked]))
    verdicts = {key: one.correct for key, one in zip(asked, made, strict=True) if not one.fault}
    return [
        [verdicts.get(key, t.correct) for key in own] for t, own in zip(replies, keys, strict=True)
    ]
