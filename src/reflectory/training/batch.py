"""What the parts of a method are given: the step, and its trajectories as flat tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import Scores, View
from reflectory.engine.shares import Share
from reflectory.engine.trajectory import Author, Ending, Trajectory
from reflectory.seeding import derive_seed, random_stream
from reflectory.training.settings import Training


@dataclass(frozen=True)
class Step:
    number: int  # from 0, within the phase
    phase_seed: int
    policy: LanguageModel
    training: Training
    # A part's state between steps. It must be JSON data, and is checkpointed.
    memory: dict[str, Any] = field(default_factory=dict)
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # A few rollouts with their signals, at steps where the loop asks for them.
    specimens: list[dict[str, Any]] | None = None

    def seed(self, *purpose: int | str) -> int:
        return derive_seed(self.phase_seed, self.number, *purpose)

    def random(self, *purpose: int | str) -> np.random.Generator:
        return random_stream(self.seed(*purpose))

    def aside(self, memory: dict[str, Any], **training: int) -> "Step":
        """For work that must leave this step's memory and metrics alone."""
        changed = self.training.model_copy(update=training)
        return replace(self, training=changed, memory=memory, logged=defaultdict(list))

    def log(self, name: str, *values: float) -> None:
        """The step reports the mean of all values logged under a name."""
        self.logged[name] += map(float, values)

    def metrics(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in self.logged.items() if values}


def rows_by_group(groups: Iterable[int]) -> list[list[int]]:
    rows = defaultdict(list)
    for row, group in enumerate(groups):
        rows[group].append(row)
    return list(rows.values())


@dataclass(frozen=True)
class TokenRewards:
    values: Tensor  # [positions], or [positions, candidates]
    mask: Tensor  # [positions]: those that are trained on


Shaper = Callable[["Batch", TokenRewards], TokenRewards]


class Batch:
    """Every tensor here has one entry per trained position, trajectory after trajectory."""

    def __init__(
        self, step: Step, trajectories: Sequence[Trajectory], shapers: Sequence[Shaper] = ()
    ) -> None:
        self.step, self.trajectories, self._shapers = step, trajectories, shapers
        self.groups = rows_by_group(t.request.group for t in trajectories)
        places = [(row, p) for row, t in enumerate(trajectories) for p in t.trained_positions]
        device = step.policy.device
        self.rows = torch.tensor([row for row, _ in places], device=device)
        self.tokens = torch.tensor([trajectories[r].tokens[p] for r, p in places], device=device)
        self.sampler_logprobs = torch.tensor(
            [trajectories[row].sampler_logprobs[p] for row, p in places], device=device
        )
        ignoring = step.training.ignore_truncated
        self.mask = self.spread(
            [not (ignoring and t.ending is Ending.TRUNCATED) for t in trajectories]
        )
        self.share = Share(trajectories, device)
        self._scores: dict[View, Scores] = {}

    def spread(self, per_trajectory: Sequence[float]) -> Tensor:
        """Give each position its trajectory's value."""
        return torch.tensor(per_trajectory, device=self.rows.device)[self.rows]

    def written_by(self, author: Author) -> Tensor:
        own = [t.authors[p] is author for t in self.trajectories for p in t.trained_positions]
        return self.mask.new_tensor(own)

    def mean_of_each(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """[trajectories]: NaN for one with no position in the mask."""
        counted = torch.ones_like(values) if mask is None else mask.to(values)
        zeros = values.new_zeros(len(self.trajectories))
        sums, counts = (zeros.index_add(0, self.rows, x) for x in (values * counted, counted))
        return sums / counts

    def shaped(self, teachers_rewards: Tensor) -> TokenRewards:
        rewards = TokenRewards(teachers_rewards, self.mask)
        for shaper in self._shapers:
            rewards = shaper(self, rewards)
        return rewards

    @property
    def views(self) -> list[View]:
        """Those that have been scored so far."""
        return list(self._scores)

    def scores(self, view: View) -> Scores:
        """Read a view of the live policy before the step's first update, which changes its head."""
        if view not in self._scores:
            training = self.step.training
            self._scores[view] = Scores(
                view,
                self.trajectories,
                self.step.policy,
                training.temperature,
                training.micro_batch_tokens,
            )
        return self._scores[view]
