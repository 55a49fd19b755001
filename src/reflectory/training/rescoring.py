"""Scoring trajectories that are not the step's batch."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from reflectory.engine.scorer import Scores, View
from reflectory.engine.trajectory import POLICY, Trajectory
from reflectory.training.batch import Step


def logprobs_under(view: View, step: Step, trajectories: Sequence[Trajectory]) -> Tensor:
    """[positions] of trajectories that are not the step's batch."""
    training = step.training
    return Scores(
        view, trajectories, step.policy, training.temperature, training.micro_batch_tokens
    ).sampled


def as_if_sampled(step: Step, others: Sequence[Trajectory]) -> list[Trajectory]:
    """Another writer's tokens, with the policy's probabilities for a ratio to be taken to."""
    if not others:
        return []
    lengths = [len(trajectory.trained_positions) for trajectory in others]
    scores = logprobs_under(View(step.policy, POLICY), step, others).split(lengths)
    return [_with_logprobs(t, own.tolist()) for t, own in zip(others, scores, strict=True)]


def _with_logprobs(trajectory: Trajectory, logprobs: list[float]) -> Trajectory:
    placed = dict(zip(trajectory.trained_positions, logprobs, strict=True))
    every = enumerate(trajectory.sampler_logprobs)
    return replace(trajectory, sampler_logprobs=tuple(placed.get(p, old) for p, old in every))
