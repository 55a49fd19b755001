"""What the parts of a method are given: the step, and its trajectories as flat tensors."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectory.engine.chunk_scores import ChunkScores, score_chunks
from reflectory.engine.distributed import RankShard
from reflectory.engine.generation.generator import Generator
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import Scores, View, score
from reflectory.engine.trajectory import POLICY, Author, Ending, Trajectory
from reflectory.seeding import derive_seed, random_stream
from reflectory.training.importance import Recomputing, importance_weights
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
    own_generator: Generator | None = None  # one that holds the policy's weights elsewhere

    @property
    def generator(self) -> Generator:
        sampler = self.own_generator or LocalGenerator(self.policy, self.policy.activation_cache)
        # In bf16, sampling and training round differently. With one update, a loss's own ratio
        # corrects for that. With more, its clip would take the rounding for a change of policy.
        is_rounded = self.policy.dtype != torch.float32 and self.training.updates_per_step > 1
        if not (self.own_generator or is_rounded):
            return sampler
        return Recomputing(sampler, self.policy, self.training, self.log, bool(self.own_generator))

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

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.log(name, time.monotonic() - started)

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
        gaps = [t.gaps for t in trajectories]
        self.importance = importance_weights(
            torch.tensor([gaps[row][p] for row, p in places], device=device),
            step.training.importance_cap,
        )
        ignoring = step.training.ignore_truncated
        self.mask = self.spread(
            [not (ignoring and t.ending is Ending.TRUNCATED) for t in trajectories]
        )
        self.share = RankShard(trajectories, device)
        self._scores: dict[View, Scores] = {}
        self._chunk_scores: dict[View, ChunkScores] = {}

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
        """Those whose `scores` have been asked for so far."""
        return list(self._scores)

    def scores(self, view: View) -> Scores:
        """Read a view of the live policy before the step's first update, which changes its head."""
        if view not in self._scores:
            training = self.step.training
            self._scores[view] = score(
                view,
                self.trajectories,
                self.step.policy,
                training.temperature,
                training.micro_batch_tokens,
            )
        return self._scores[view]

    def entropies(self) -> Tensor:
        """[positions]: the policy's, before the step's first update."""
        scores = self.scores(View(self.step.policy, POLICY))
        return self.share.map(lambda at: [scores.at(at).entropy()], scores.vocabulary_size)[0]

    def chunk_scores(self, view: View) -> ChunkScores:
        """In place of `scores`, for a view that has another tokenizer than the policy."""
        if view not in self._chunk_scores:
            policy, training = self.step.policy, self.step.training
            self._chunk_scores[view] = score_chunks(
                view, self.trajectories, policy, training.temperature, training.micro_batch_tokens
            )
        return self._chunk_scores[view]


def turn_of_each_position(batch: Batch) -> Tensor:
    """[positions]: turns are numbered through the whole batch."""
    owners = [
        (row, t.turns[p]) for row, t in enumerate(batch.trajectories) for p in t.trained_positions
    ]
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
    return batch.rows.new_tensor([numbers[owner] for owner in owners])


def mean_within(labels: Tensor, values: Tensor, weights: Tensor | None = None) -> Tensor:
    """[positions]: the mean of the values that share each position's label."""
    weights = torch.ones_like(values) if weights is None else weights
    zeros = values.new_zeros(int(labels.max()) + 1)
    sums, counts = (zeros.index_add(0, labels, part) for part in (values * weights, weights))
    return (sums / counts)[labels]


def logprobs_under(view: View, step: Step, trajectories: Sequence[Trajectory]) -> Tensor:
    """[positions] of trajectories that are not the step's batch."""
    training = step.training
    return score(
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
