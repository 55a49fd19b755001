"""Generating and grading in one call, for evaluation, validation and traces."""

from collections.abc import Sequence
from dataclasses import replace

from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import DecodingHook, Generator, Sampling
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.tasks.graders.base import Grade
from reflectory.tasks.graders.dispatch import as_graded
from reflectory.tasks.problems import Attempt, Problem


def roll_out(
    generator: Generator,
    requests: Sequence[Request],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    hook: DecodingHook | None = None,
) -> list[Trajectory]:
    """Generate a trajectory for each request, and give it its reward."""
    return assign_rewards(generate(generator, requests, sampling, seed, label, hook))


def attempt_problems(
    generator: Generator,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
) -> list[Attempt]:
    """A graded attempt at each problem, on the direct prompt alone."""
    requests = [Request(problem) for problem in problems]
    return [as_attempt(made) for made in roll_out(generator, requests, sampling, seed, label)]


def as_attempt(trajectory: Trajectory) -> Attempt:
    reward, tokens = trajectory.reward, len(trajectory.trained_positions)
    fault, verdict, parts = trajectory.grading_fault, trajectory.verdict, trajectory.reward_parts
    grade = None if reward is None else Grade(reward, fault, None, verdict, parts)
    truncated = trajectory.ending is Ending.TRUNCATED
    problem = trajectory.request.problem
    attempt = as_graded(problem, trajectory.text, truncated, tokens, grade)
    if not trajectory.dialogue:
        return attempt
    ending, invalid = trajectory.ending.value, len(trajectory.invalid_turns)
    played = replace(attempt, dialogue=trajectory.dialogue, ending=ending, invalid_actions=invalid)
    return replace(played, environment_reward=trajectory.environment_reward)
