"""An arm's first step, as far as the update: what would following its signal gain?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.evaluation.probes.forecasts import FEWEST_TO_SETTLE, Forecast
from reflectory.evaluation.probes.labels import Labels, are_shares, scores_of, span_of
from reflectory.evaluation.probes.reweighting import (
    Array,
    agreement,
    gain_between,
    label_shares,
    sample_shares,
)
from reflectory.evaluation.probes.rounds import Allowance
from reflectory.evaluation.probes.signal_checks import SignalChecks
from reflectory.seeding import derive_seed
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective
from reflectory.training.rollouts import demonstrated, demonstrations
from reflectory.training.settings import Training

DEFAULT_GROUP_SIZE = 4  # replies to rank, for a method that itself samples only one
FOLLOWED = 0.5  # the part of the way to a teacher's target that a student is taken to go
# Grades and solutions point the right way by design, so only a pilot can measure their worth.
# Until then they are expected to win a part of the room above the start, give or take as much.
OF_THE_ROOM, USUAL_GAIN = 1 / 3, 0.05
KEPT_PROBLEMS = 4


def group_size(objective: Objective) -> int:
    if objective.source is demonstrations:
        return 1
    return objective.rollouts if objective.rollouts > 1 else DEFAULT_GROUP_SIZE


@dataclass
class FirstStep:
    """A problem's replies are all of the `labels`, or else a group that the start samples."""

    start: LanguageModel
    objective: Objective
    training: Training
    labels: Labels | None
    temperature: float  # of the test
    checks: SignalChecks = field(default_factory=SignalChecks)
    pilot_learnt: bool = False  # then some groups are not tied, even if all of these are
    problems: int = 0
    has_teacher: bool = False  # and no signal from the grader
    # For a few problems: replies that hold the start's log-probabilities, each with its share.
    kept: list[list[tuple[Trajectory, float]]] = field(default_factory=list)
    # For each problem whose replies were all graded, [3, replies]: the start's log-probabilities,
    # the sums of the token rewards, and the scores.
    _graded: list[Array] = field(default_factory=list)
    _taught: list[float] = field(default_factory=list)  # the best score that each has to offer

    def run(
        self, problems: Sequence[Problem], allowance: Allowance, seed: int, smallest_gain: float
    ) -> None:
        training = self.training.model_copy(update={"temperature": 1} if self.labels else {})
        for some in allowance.rounds(problems):
            self._take(
                Step(0, derive_seed("probe", seed, self.problems), self.start, training), some
            )
            self.problems += len(some)
            if allowance.may_stop(self.problems) and (forecast := self.forecast()):
                is_assumed = not (self.has_teacher or self.labels)
                is_enough = is_assumed and self.problems >= FEWEST_TO_SETTLE
                if is_enough or forecast.is_settled(smallest_gain):
                    return

    def forecast(self) -> Forecast | None:
        """None if no problem had better and worse replies to show anything."""
        if not self._graded:
            return None
        logprobs, rewards, scores = np.stack(self._graded, axis=1)
        span = span_of(np.append(scores, self._taught))
        before = np.full_like(scores, 1 / scores.shape[1])
        if self.labels:
            before = label_shares(logprobs, self.temperature)
        is_graded = self.pilot_learnt and self.checks.tied is not None
        if not (self.objective.source is demonstrations or is_graded or np.ptp(scores, 1).any()):
            return None
        if not self.has_teacher:
            return self._by_design(logprobs, before, scores, span)
        if self.labels:
            after = label_shares(logprobs + FOLLOWED * rewards, self.temperature)
        else:
            after = sample_shares(logprobs, FOLLOWED * rewards, self.temperature)
        return gain_between(before, after, scores, span)

    def _by_design(self, logprobs: Array, shares: Array, scores: Array, span: float) -> Forecast:
        level = (shares * scores).sum(axis=1)
        best = self._taught or (1 if are_shares(scores) else scores.max())
        room = Forecast.mean_of(np.asarray(best) - level, span)
        if room.value <= 0:  # the solutions are no better than the start's own replies
            return room
        expected = OF_THE_ROOM * room.value
        if not self.labels or not len(known := agreement(logprobs, scores)):
            return replace(room, value=min(expected, USUAL_GAIN * span), error=USUAL_GAIN * span)
        # Labels of which the start has no inkling are random, or slow to learn.
        gain = Forecast.mean_of(known, 1).scaled(expected)
        return replace(gain.doubted(gain.value / 2), span=span)

    def _take(self, step: Step, problems: Sequence[Problem]) -> None:
        imitates, groups = self.objective.source is demonstrations, dict(enumerate(problems))
        rollouts = replace(self.objective, generate=None).rollouts_at(step)
        if self.labels:
            replies = rollouts.reward(
                self.labels.replies(self.start, rollouts.requests_for(groups, 1))
            )
        else:
            requests = rollouts.requests_for(groups, group_size(self.objective))
            replies = rollouts.generate_and_reward(requests, 0)
        self.checks.faults += step.logged["grading_faults"]
        if not (replies := replies if imitates else self.objective.review(step, replies)):
            return
        batch = Batch(step, replies, self.objective.shapers)
        if self.labels:  # a term that asks for these scores shares the pass
            batch.sampler_logprobs = batch.scores(View(self.start)).sampled
        signals = [] if imitates else [term(batch) for term in self.objective.terms]
        rewards = self._token_rewards(batch, signals)
        sums = (_sum_of_each_reply(batch, values) for values in (batch.sampler_logprobs, rewards))
        table = np.stack([*sums, scores_of(replies)])  # [3, replies]
        if any(signal.from_grader for signal in signals):
            self.checks.add_ties([*self._ties(batch, table[0])])
        self.checks.add_closeness(batch)
        self._keep(batch, table[0])

        size = len(self.labels.tokens) if self.labels else group_size(self.objective)
        whole = [r for r in batch.groups if len(r) == size and np.isfinite(table[:, r]).all()]
        self._graded += [table[:, rows] for rows in whole]
        if imitates and likelihood in self.objective.terms:  # others also read bad replies
            self._taught += [_score_of_solution(step, replies[r[0]].request.problem) for r in whole]

    def _token_rewards(self, batch: Batch, signals: Sequence[Signal]) -> Tensor:
        """[positions]: the mean over the signals that do not come from the grader."""
        taught = [(s, s.rewards()) for s in signals if s.rewards and not s.from_grader]
        self.has_teacher = bool(taught) and not any(signal.from_grader for signal in signals)
        if any(trajectory.reward is not None for trajectory in batch.trajectories):
            for signal, rewards in taught:
                self.checks.add_ranking(batch, signal, rewards)
        total = sum(abs(signal.weight) for signal, _ in taught) or 1
        weighted = (rewards * s.mask * s.weight / total for s, rewards in taught)
        return sum(weighted, torch.zeros_like(batch.sampler_logprobs))

    def _ties(self, batch: Batch, logprobs: Array) -> list[float]:
        """For each group, whether its replies got one grade, or the chance that sampled ones do."""
        tied = []
        for rows in batch.groups:
            grades = np.array([batch.trajectories[row].reward or 0 for row in rows])
            if self.labels and np.ptp(grades):
                [shares] = label_shares(logprobs[None, rows], 1)
                of_each = np.array([shares[grades == grade].sum() for grade in {*grades}])
                tied.append(float((of_each**self.objective.rollouts).sum()))
            elif len(rows) > 1 or not any(self.checks.faults):  # one that faults left is no tie
                tied.append(float(not np.ptp(grades)))
        return tied

    def _keep(self, batch: Batch, logprobs: Array) -> None:
        lengths = [len(reply.trained_positions) for reply in batch.trajectories]
        own = batch.sampler_logprobs.split(lengths)
        for rows in batch.groups[: KEPT_PROBLEMS - len(self.kept)]:
            if not self.labels:
                self.kept.append(
                    [(batch.trajectories[row], 1 / len(rows[-2:])) for row in rows[-2:]]
                )
                continue
            self.kept.append([])
            for row in rows:
                reply = batch.trajectories[row]
                known = (*reply.sampler_logprobs[: reply.prompt_length], *own[row].tolist())
                self.kept[-1].append(
                    (replace(reply, sampler_logprobs=known), np.exp(logprobs[row]))
                )


def _sum_of_each_reply(batch: Batch, values: Tensor) -> Array:
    sums = values.new_zeros(len(batch.trajectories)).index_add(0, batch.rows, values)
    return sums.cpu().double().numpy()


def _score_of_solution(step: Step, problem: Problem) -> float:
    """One that cannot be graded, as an episode cannot without being played, is taken for right."""
    if problem.environment or not problem.solution:
        return 1
    [score] = scores_of(assign_rewards([demonstrated(step, Request(problem), problem)]))
    return float(np.nan_to_num(score, nan=1))
