"""What a pilot changed: how far the model moved, and what it gained on validation problems."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from reflectory.engine.attempts import roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import POLICY, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.evaluation.probes.forecasts import Forecast
from reflectory.evaluation.probes.labels import (
    COVERED,
    MICRO_BATCH_TOKENS,
    Labels,
    scores_of,
    span_of,
)
from reflectory.evaluation.probes.pilot import Pilot
from reflectory.evaluation.probes.reweighting import Array, gain_between, label_shares
from reflectory.evaluation.probes.rounds import Allowance
from reflectory.seeding import derive_seed
from reflectory.tasks.problems import Problem
from reflectory.training.losses.policy_gradient import k3
from reflectory.training.ranking import Ranking

# KL divergences from the start, in nats for each reply:
STILL = 0.05  # what a whole arm must reach to change a test's result
FAINT = 0.1  # below this, bf16's rounding is a large part of what is measured
NEAR = 0.5  # how far a pilot's direction is trusted
# And for each token. Beyond it, what was measured at the start no longer holds.
FAR = 2.0
# AdamW's first updates swing one label's probability by several nats, which later updates undo.
# So a pilot on labels has gone far only once it has had this many, or has stopped giving labels.
SETTLING_UPDATES, STILL_ANSWERING = 8, 0.1

Kept = Sequence[Sequence[tuple[Trajectory, float]]]  # as `FirstStep.kept`


@dataclass(frozen=True)
class Drift:
    nats: float  # for each reply
    is_still: bool = False
    is_far: bool = False


def drift_of(pilot: Pilot, kept: Kept, temperature: float, are_labels: bool) -> Drift:
    """How far the pilot moved, and whether the whole arm would move at all."""
    nats, tokens, covered = _divergence(pilot.policy, kept, temperature)
    if nats >= FAINT:
        may_recover = are_labels and pilot.updates < SETTLING_UPDATES and covered > STILL_ANSWERING
        return Drift(nats, is_far=nats > FAR * tokens and not may_recover)
    with pilot.extrapolated():
        further, *_ = _divergence(pilot.policy, kept, temperature)
    # Rounding adds as much to the first figure as to the second.
    return Drift(nats, is_still=max(further - nats, further / pilot.reach) < STILL)


def _divergence(policy: LanguageModel, kept: Kept, temperature: float) -> list[float]:
    """For a problem: KL(start || policy), a reply's length, and the policy's chance of these."""
    replies = [reply for own in kept for reply, _ in own]
    shares = [(share, len(reply.trained_positions)) for own in kept for reply, share in own]
    now = score(View(policy, POLICY), replies, policy, temperature, MICRO_BATCH_TOKENS).sampled
    then = now.new_tensor([r.sampler_logprobs[p] for r in replies for p in r.trained_positions])
    weights = now.new_tensor([share for share, length in shares for _ in range(length)])
    nats = torch.nan_to_num(k3(then, now), nan=0) @ weights
    covered = sum(own.sum().exp() for own in now.split([length for _, length in shares]))
    return [float(total) / len(kept) for total in (nats, weights.sum(), covered)]


@dataclass
class Comparison:
    """The pilot against its start. Each method yields the forecast so far, after each round."""

    pilot: Pilot
    start: LanguageModel
    problems: Sequence[Problem]
    allowance: Allowance

    def by_labels(self, labels: Labels, temperature: float, drift: Drift) -> Iterator[Forecast]:
        """A first step of AdamW overshoots, so what counts is its direction, unless it went far."""
        # A divergence grows with the square of the distance.
        step = min(self.pilot.reach, math.sqrt(NEAR / (drift.nats or NEAR)))
        rows: list[Array] = []  # for each problem, [3, labels]
        for some in self.allowance.rounds(self.problems):
            replies = labels.replies(self.start, [*map(Request, some)])
            sides = (labels.logprobs(model, replies) for model in (self.start, self.pilot.policy))
            table = np.stack([*sides, labels.scores(replies)], axis=1)
            if not (rows := rows + [row for row in table if np.isfinite(row).all()]):
                continue
            then, now, scores = np.stack(rows, axis=1)
            if drift.is_far:
                before, after = (label_shares(x, temperature) * _answering(x) for x in (then, now))
                yield gain_between(before, after, scores - scores.min(), span_of(scores))
            else:
                ends = (then + sign * step * (now - then) for sign in (-1, 1))
                before, after = (label_shares(end, temperature) for end in ends)
                yield gain_between(before, after, scores, span_of(scores)).scaled(1 / 2)

    def by_replies(self, sampling: Sampling, seed: int) -> Iterator[Forecast]:
        """Both write a reply as in the test, with the same random numbers.

        It yields nothing while all replies have the same score, which shows nothing.
        """
        rows: list[Array] = []  # for each problem, [2]
        for some in self.allowance.rounds(self.problems):
            asked = [*map(Request, some)], sampling, derive_seed("pilot", seed, some[0].id)
            models = self.start, self.pilot.policy
            graded = [reply for one in models for reply in roll_out(LocalGenerator(one), *asked)]
            rows += [row for row in scores_of(graded).reshape(2, -1).T if np.isfinite(row).all()]
            if rows and (np.ptp(scores := np.array(rows)) or scores.max() == 1):
                # Later steps add less, so a gain is taken to grow with the root of the length.
                gain = Forecast.mean_of(scores[:, 1] - scores[:, 0], span_of(scores))
                yield gain.scaled(math.sqrt(self.pilot.reach))

    def by_ranking(self) -> Iterator[Forecast]:
        """Preference accuracy, at which every start has one half."""
        pairs, shares = [], []
        with suppress(ReflectoryError):  # a few thumbs may all be of one kind
            pairs = [*Ranking(self.problems).pairs.values()]
        for some in self.allowance.rounds(pairs):
            ids = {reply.id for own in some for pair in own for reply in pair}
            ranking = Ranking([problem for problem in self.problems if problem.id in ids])
            sides = (ranking.logprobs(model) for model in (self.pilot.policy, self.start))
            shares += [attempt.score or 0 for attempt in ranking.attempts(*sides)]
            yield Forecast.mean_of(np.array(shares) - 0.5, 1, unseen=0.5)


def _answering(logprobs: Array) -> Array:
    """[problems, 1]: below 1 where the model would rather write something that is no label."""
    return np.asarray(np.minimum(np.exp(logprobs).sum(axis=1, keepdims=True) / COVERED, 1))
