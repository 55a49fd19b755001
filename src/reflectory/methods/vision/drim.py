"""DRIM: a wrong episode pays for having looked at one place again and again (arXiv:2512.17306).

    o    = mean over pairs of crops of max(0, IoU - tolerance)   `Drim.redundancy`
    R    = grade - [wrong] * weight * o                          `Drim.with_penalty`
    loss = GRPO's, for R                                         `Grpo.loss_term`

A crop is a zoom's box in the original image. IoU is the area of two boxes' intersection over that
of their union.
"""

from dataclasses import replace
from itertools import combinations
from statistics import fmean
from typing import ClassVar

from pydantic import NonNegativeFloat

from reflectory.engine.trajectory import Trajectory
from reflectory.images.references import Reference, images_in
from reflectory.methods.baselines.grpo import Grpo
from reflectory.progress import note
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.environments.turns import answered_calls
from reflectory.training.batch import Step
from reflectory.training.losses.advantages import outcome_reward, with_parts
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval


class Drim(Grpo):
    """DRIM is GRPO with a penalty on wrong episodes whose zooms overlap."""

    paper: ClassVar[str] = "arXiv:2512.17306"

    name: str = "drim"
    weight: NonNegativeFloat = 0.2
    """The weight of the penalty."""
    tolerance: UnitInterval = 0.5
    """The overlap of two crops, as their IoU, up to which they cost nothing."""

    def objective(self, setup: Setup) -> Objective:
        grpo = super().objective(setup)
        played = {problem.environment for problem in grpo.problems} - {""}
        if not any(environment_of(one).name == "image_bank" for one in played):
            note("No problem has `environment: image_bank`, so drim is plain GRPO here.")
        return replace(grpo, reviews=(self.with_penalty,))

    def with_penalty(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        def penalised(t: Trajectory) -> Trajectory:
            step.log("crops", len(crops := crops_of(t)))  # not zooming would avoid the penalty
            cost = 0 if t.correct else self.redundancy(crops)
            return with_parts(step, t, grade=(1, outcome_reward(t)), overlap=(-self.weight, cost))

        return [*map(penalised, episodes)]

    def redundancy(self, crops: list[Reference]) -> float:
        return fmean(
            [max(0, iou(*pair) - self.tolerance) for pair in combinations(crops, 2)] or [0]
        )


def crops_of(episode: Trajectory) -> list[Reference]:
    turns, tools = episode.dialogue, episode.request.problem.tools
    return [
        Reference.of(image)
        for action, observation in zip(turns[::2], turns[1::2], strict=True)
        for call, result in answered_calls(action, observation, tools)
        if call.name == "zoom"
        for image in images_in(result)
    ]


def iou(first: Reference, second: Reference) -> float:
    if first.sha256 != second.sha256 or not (first.box and second.box):
        return 0

    def area(left: int, top: int, right: int, bottom: int) -> int:
        return max(right - left, 0) * max(bottom - top, 0)

    a, b = first.box, second.box
    shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return shared / (area(*a) + area(*b) - shared)
