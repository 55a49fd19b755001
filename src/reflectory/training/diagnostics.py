"""The metrics of an update."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.scorer import Detail, Distribution
from reflectory.engine.trajectory import Author
from reflectory.training.batch import Step
from reflectory.training.learner import Learner
from reflectory.training.losses.divergences import Support, kl
from reflectory.training.losses.policy_gradient import k3
from reflectory.training.losses.signals import LossBatch
from reflectory.training.specimens import (
    select_samples,
)
from reflectory.training.stability import (
    Diverged,
    checking_stability,
)

TOP_K = 16
POSITIONS = 128  # about so many of a batch have their whole distributions measured
NAMES = (
    "entropy",
    "kl/sampler",
    "clipped_share",
    "kl/teacher",
    "overlap",
    "teacher_entropy",
    "entropy_gap",
    "teacher_reward/right",
    "teacher_reward/wrong",
)


class UpdateMetrics:
    """Means over positions, taken from the forward pass that the update makes anyway."""

    def __init__(self, loss_batch: LossBatch, in_update: Tensor) -> None:
        self.batch = batch = loss_batch.batch
        self.signals = loss_batch.signals
        # A teacher's metrics need its full distributions, which not every scorer gives.
        has_full = all(view.scorer.detail is Detail.FULL for view in batch.views)
        self.teachers = [signal for signal in self.signals if signal.teacher and has_full]
        self.stride = max(len(batch.rows) // POSITIONS, 1)
        self.totals = batch.sampler_logprobs.new_zeros(2, len(NAMES))  # sums, and counts
        self.is_right = batch.spread([t.correct for t in batch.trajectories])
        self.is_graded = batch.spread([t.reward is not None for t in batch.trajectories])
        self.was_sampled = batch.written_by(Author.POLICY) & ~batch.sampler_logprobs.isnan()
        self.counts = {
            "clipped_share": sum(int((s.mask & in_update).sum()) for s in self.signals if s.clipped)
        }
        # Replies that have no gradient are never read, so their entropy must come from the
        # sampler: the mean of -ln p over sampled tokens estimates it without bias.
        sampled = batch.sampler_logprobs[self.was_sampled & in_update]
        self.estimated = {}
        if len(sampled):
            self.estimated = {"kl/sampler": 0.0, "entropy": -float(sampled.mean())}

    @torch.no_grad()
    def observe(self, policy: Distribution, at: Tensor) -> None:
        drift = k3(self.batch.sampler_logprobs[at], policy.sampled)
        self._add("kl/sampler", drift[self.was_sampled[at]])
        for signal in self.signals:
            if signal.clipped:
                self._add("clipped_share", signal.clipped(policy, at)[signal.mask[at]])
        if (self.teachers or not self.estimated) and (chosen := at % self.stride == 0).any():
            self._measure(Distribution(policy.logprobs[chosen], policy.tokens[chosen]), at[chosen])

    def _measure(self, ours: Distribution, at: Tensor) -> None:
        self._add("entropy", entropy := ours.entropy())
        for signal in self.teachers:
            assert signal.teacher
            theirs = signal.teacher(at)
            baseline = signal.baseline(at) if signal.baseline else ours
            reward, their_entropy = theirs.sampled - baseline.sampled, theirs.entropy()
            for known in (view.known for view in (theirs, baseline) if view.known is not None):
                reward *= known[ours.tokens]
            self._add("kl/teacher", kl(*Support().restrict(ours, theirs)))
            self._add("overlap", ours.overlap(theirs, TOP_K))
            self._add("teacher_entropy", their_entropy)
            self._add("entropy_gap", (their_entropy - entropy).abs())
            self._add("teacher_reward/right", reward[self.is_right[at]])
            self._add("teacher_reward/wrong", reward[self.is_graded[at] & ~self.is_right[at]])

    def _add(self, name: str, values: Tensor) -> None:
        self.totals[0, NAMES.index(name)] += values.sum()
        self.totals[1, NAMES.index(name)] += len(values)

    def means(self) -> dict[str, float]:
        """Over all processes."""
        sums, seen = distributed.all_reduce(self.totals).tolist()
        counts = dict(zip(NAMES, seen, strict=True)) | self.counts
        measured = {n: s / counts[n] for n, s in zip(NAMES, sums, strict=True) if counts[n]}
        return self.estimated | measured


def log_update(step: Step, metrics: Mapping[str, float]) -> None:
    """Stops the run before the update is applied, if its loss or gradient is not finite."""
    for name, value in metrics.items():
        if math.isfinite(value):
            step.log(name, value)
        elif name not in NAMES:
            raise Diverged(step, f"{name} is {value}")


@contextmanager
def watching_updates(learner: Learner, step: Step, loss_batch: LossBatch) -> Iterator[None]:
    if step.specimens is not None:
        step.specimens.extend(select_samples(loss_batch.batch, loss_batch.signals))
    with checking_stability(learner, step, loss_batch.batch):
        yield
    if not step.logged["clipped_share"]:
        step.log("clipped_share", 0)
