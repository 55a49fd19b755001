"""Findings on an arm's signals, from batches that are not trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from reflectory.engine.scorer import Detail, View
from reflectory.engine.trajectory import POLICY, TEACHER
from reflectory.evaluation.probes.findings import FIX_THE_GRADER, Finding, Leaning, side_of
from reflectory.evaluation.probes.reweighting import Array
from reflectory.evaluation.statistics import accuracy, mean_of
from reflectory.training.batch import Batch
from reflectory.training.diagnostics import TOP_K
from reflectory.training.losses.signals import Signal

USUAL_OVERLAP = 0.7  # at the start of the runs that worked in arXiv:2604.13016
ROUNDING = 1e-4  # of a reply's mean token reward


@dataclass
class SignalChecks:
    """Gathers a value for each problem, batch after batch."""

    faults: list[float] = field(default_factory=list)  # for each reply. No batch holds those.
    tied: list[float] | None = None  # None if no signal comes from the grader
    ranked: dict[str, list[float]] = field(default_factory=dict)  # by signal
    # By view: the overlap, the gap in entropy and the size of that gap
    close: dict[str, list[Array]] = field(default_factory=lambda: defaultdict(list))

    def add_ties(self, tied: Sequence[float]) -> None:
        self.tied = [*(self.tied or ()), *tied]

    def add_ranking(self, batch: Batch, signal: Signal, rewards: Tensor) -> None:
        """How often a better reply has a higher mean token reward than a worse one."""
        means = _mean_of_each_reply(batch, rewards, signal.mask)
        grades = np.array([t.reward for t in batch.trajectories], dtype=float)  # NaN if ungraded
        shares = self.ranked.setdefault(signal.name, [])
        for rows in batch.groups:
            is_better = np.greater.outer(grades[rows], grades[rows])
            leads = np.subtract.outer(means[rows], means[rows])[is_better]
            if len(leads := leads[~np.isnan(leads)]):
                shares.append(np.where(abs(leads) < ROUNDING, 0.5, leads > 0).mean())

    def add_closeness(self, batch: Batch) -> None:
        """How alike each other view and the student are, on the student's replies."""
        policy = batch.step.policy
        is_guided = any(POLICY in t.request.contexts for t in batch.trajectories)
        for view in batch.views:
            is_other = view.model is not policy or view.reader not in (None, POLICY)
            if is_other and view.scorer.detail is Detail.FULL:
                self._compare(batch, View(policy, POLICY if is_guided else None), view)

    def _compare(self, batch: Batch, own: View, view: View) -> None:
        student, other = batch.scores(own), batch.scores(view)

        def compare(at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            ours, theirs = student.at(at), other.at(at)
            gap = theirs.entropy() - ours.entropy()
            return ours.overlap(theirs, TOP_K), gap, gap.abs()

        by_token = batch.share.map(compare, student.vocabulary_size)
        by_reply = np.stack([_mean_of_each_reply(batch, values) for values in by_token], axis=1)
        reader = "" if view.reader in (None, TEACHER) else f" with {view.reader}"
        for rows in batch.groups:
            if view.reads(batch.trajectories[rows[0]]):
                self.close[view.model.name + reader].append(by_reply[rows].mean(axis=0))

    def findings(self, problems: int) -> Iterator[Finding]:
        if any(self.faults):
            advice = f"Some replies could not be graded. {FIX_THE_GRADER}"
            yield Finding("grading_faults", accuracy(self.faults), problems, advice)
        if self.tied is not None:
            yield self._tied_groups(self.tied)
        yield from map(self._ranking, self.ranked)
        for label in self.close:
            yield from self._closeness(label)

    def _tied_groups(self, tied: Sequence[float]) -> Finding:
        all_tied = all(share == 1 for share in tied)
        if all_tied and any(self.faults):
            advice = f"The grader failed on replies that might have differed. {FIX_THE_GRADER}"
            return Finding("tied_groups", None, 0, advice, "neither")
        estimate = accuracy(tied)
        if all_tied:
            advice = (
                "No problem had both better and worse replies, so the grader teaches nothing yet. "
                "Try easier or harder problems, more rollouts or a warm start."
            )
        else:
            advice = {
                "for": "Most groups are tied, and so wasted. Choose problems by their "
                "`pass_rates`.",
                "against": "Most groups have better and worse replies to learn from.",
                "neither": "Some groups have better and worse replies to learn from. Others are "
                "tied.",
            }[side_of(estimate, 0.5)]
        leaning: Leaning = "neither" if all_tied else "for"
        return Finding("tied_groups", estimate, len(tied), advice, leaning)

    def _ranking(self, signal: str) -> Finding:
        name = f"ranking/{signal}"
        if not (shares := self.ranked[signal]):
            remedy = FIX_THE_GRADER if any(self.faults) else "Raise `probe.total_rollouts`."
            advice = f"No problem had a right and a wrong reply to rank. {remedy}"
            return Finding(name, None, 0, advice, "neither")
        leaning = side_of(estimate := accuracy(shares), 0.5)
        advice = {
            "for": "The token reward puts right replies above wrong ones.",
            "against": "The token reward puts wrong replies above right ones.",
            "neither": "The probe can't tell whether the token reward favours right "
            "replies. Raise `probe.total_rollouts` to narrow the interval.",
        }[leaning]
        return Finding(name, estimate, len(shares), advice, leaning)

    def _closeness(self, label: str) -> Iterator[Finding]:
        overlaps, gaps, sizes = np.transpose(self.close[label])
        overlap = accuracy(overlaps)
        advice = (
            "It weighs mostly the same tokens as the student."
            if overlap.value >= USUAL_OVERLAP
            else "It weighs other tokens than the student. `sft` on its traces brings them closer."
        )
        yield Finding(f"overlap/{label}", overlap, len(overlaps), advice)
        advice = {
            "for": "It is less sure than the student, whose replies would gain variety in copying "
            "it.",
            "against": "It is surer than the student, whose replies would lose variety in copying "
            "it.",
            "neither": "It is about as sure as the student, on average.",
        }[side_of(gap, 0) if (gap := mean_of(gaps)) else "neither"]
        yield Finding(f"entropy_gap/{label}", mean_of(sizes, at_least=0), len(sizes), advice)


def _mean_of_each_reply(batch: Batch, values: Tensor, mask: Tensor | None = None) -> Array:
    return batch.mean_of_each(values, mask).cpu().double().numpy()
