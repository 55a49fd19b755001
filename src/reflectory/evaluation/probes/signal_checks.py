"""Looking at the signals of one batch, without training on them."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from reflectory.engine.scorer import Detail, View
from reflectory.engine.trajectory import POLICY, TEACHER
from reflectory.evaluation.probes.findings import Finding, Leaning, side_of
from reflectory.evaluation.statistics import accuracy, mean_of
from reflectory.training.batch import Batch, Step
from reflectory.training.diagnostics import TOP_K
from reflectory.training.losses.signals import Signal

USUAL_OVERLAP = 0.7  # at the start of the runs that worked in arXiv:2604.13016
ROUNDING = 1e-4  # of a reply's mean token reward
FIX_THE_GRADER = "Mend the grader first: the stage's log gives the first cause."


def check_signals(batch: Batch, signals: Sequence[Signal]) -> Iterator[Finding]:
    if any(signal.from_grader for signal in signals):
        yield tied_groups(batch)
    if any(trajectory.reward is not None for trajectory in batch.trajectories):
        yield from (ranking(batch, s) for s in signals if s.rewards and not s.from_grader)
    for view in batch.views:
        is_other = view.model is not batch.step.policy or view.reader not in (None, POLICY)
        if is_other and view.scorer.detail is Detail.FULL:
            yield from closeness(batch, view)


def ungraded(step: Step) -> Iterator[Finding]:
    """The share of replies that the grader failed on, if there are any. No batch holds them."""
    if _had_faults(step):
        advice = f"Some replies could not be graded. {FIX_THE_GRADER}"
        share = accuracy(step.logged["grading_faults"])
        yield Finding("grading_faults", share, step.training.prompts_per_step, advice)


def tied_groups(batch: Batch) -> Finding:
    # Faults can leave a group with one reply, which is not a tie.
    groups = [rows for rows in batch.groups if len(rows) > 1 or not _had_faults(batch.step)]
    tied = [len({batch.trajectories[row].reward for row in rows}) == 1 for rows in groups]
    if all(tied) and _had_faults(batch.step):
        advice = f"The grader failed on replies that might have differed. {FIX_THE_GRADER}"
        return Finding("tied_groups", None, 0, advice, "neither")
    estimate = accuracy(tied)
    if all(tied):
        advice = (
            "No problem had both better and worse replies, so the grader teaches nothing yet. Try "
            "easier or harder problems, more rollouts or a warm start."
        )
    else:
        advice = {
            "for": "Most groups are tied, and so wasted. Choose problems by their `pass_rates`.",
            "against": "Most groups have better and worse replies to learn from.",
            "neither": "Some groups have better and worse replies to learn from. Others are tied.",
        }[side_of(estimate, 0.5)]
    leaning: Leaning = "neither" if all(tied) else "for"
    return Finding("tied_groups", estimate, len(tied), advice, leaning)


def ranking(batch: Batch, signal: Signal) -> Finding:
    """How often a better reply has a higher mean token reward than a worse one to its problem."""
    assert signal.rewards
    means = _mean_of_each_reply(batch, signal.rewards(), signal.mask)
    grades = np.array([t.reward for t in batch.trajectories], dtype=float)  # NaN if ungraded
    shares = []
    for rows in batch.groups:
        leads = np.subtract.outer(means[rows], means[rows])[np.greater.outer(*[grades[rows]] * 2)]
        if len(leads := leads[~np.isnan(leads)]):
            shares.append(np.where(abs(leads) < ROUNDING, 0.5, leads > 0).mean())
    name = f"ranking/{signal.name}"
    if not shares:
        remedy = FIX_THE_GRADER if _had_faults(batch.step) else "Raise `probe.total_rollouts`."
        advice = f"No problem had a right and a wrong reply to rank. {remedy}"
        return Finding(name, None, 0, advice, "neither")
    leaning = side_of(estimate := accuracy(shares), 0.5)
    advice = {
        "for": "The token reward puts right replies above wrong ones.",
        "against": "The token reward puts wrong replies above right ones, and would teach them.",
        "neither": "The token reward is not shown to rank replies better than chance. Try another "
        "teacher, or raise `probe.total_rollouts` if the interval is wide.",
    }[leaning]
    return Finding(name, estimate, len(shares), advice, leaning)


def closeness(batch: Batch, view: View) -> Iterator[Finding]:
    """How alike a view and the student are, on the student's replies."""
    student, other = batch.scores(View(batch.step.policy, POLICY)), batch.scores(view)

    def compare(at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ours, theirs = student.at(at), other.at(at)
        gap = theirs.entropy() - ours.entropy()
        return ours.overlap(theirs, TOP_K), gap, gap.abs()

    by_reply = (
        _mean_of_each_reply(batch, values)
        for values in batch.share.map(compare, student.vocabulary_size)
    )
    if not (groups := [rows for rows in batch.groups if view.reads(batch.trajectories[rows[0]])]):
        return
    overlaps, gaps, sizes = ([means[rows].mean() for rows in groups] for means in by_reply)
    label = view.model.name + ("" if view.reader in (None, TEACHER) else f" with {view.reader}")
    overlap = accuracy(overlaps)
    advice = (
        "It weighs mostly the same tokens as the student."
        if overlap.value >= USUAL_OVERLAP
        else "It weighs other tokens than the student. Try `sft` on its traces first."
    )
    yield Finding(f"overlap/{label}", overlap, len(overlaps), advice)
    advice = {
        "for": "It is less sure than the student, whose replies would gain variety in copying it.",
        "against": "It is surer than the student, whose replies would lose variety in copying it.",
        "neither": "It is about as sure as the student, on average.",
    }[side_of(gap, 0) if (gap := mean_of(gaps)) else "neither"]
    yield Finding(f"entropy_gap/{label}", mean_of(sizes, at_least=0), len(sizes), advice)


def _had_faults(step: Step) -> bool:
    return any(step.logged.get("grading_faults", ()))


def _mean_of_each_reply(
    batch: Batch, values: Tensor, mask: Tensor | None = None
) -> NDArray[np.float64]:
    return batch.mean_of_each(values, mask).cpu().double().numpy()
