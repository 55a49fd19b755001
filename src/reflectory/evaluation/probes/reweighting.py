"""The gain from making some replies likelier than others, worked out without writing new ones.

A greedy test asks which reply is likeliest, so a model that only grows surer gains nothing there.
With a temperature of 0, both functions therefore compare the models at equal sharpness.

All arrays are [problems, replies]. `shift` is a change in each reply's log-probability.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import entr, softmax

from reflectory.evaluation.probes.forecasts import Forecast

Array = NDArray[np.float64]

# Greedy decoding is smoothed to this mean entropy, in nats: about a toss-up between two labels.
ENTROPY = 0.7


def label_shares(logprobs: Array, temperature: float) -> Array:
    """How often a test at this temperature gets each label."""
    if temperature:
        return np.asarray(softmax(logprobs / temperature, axis=1))
    wanted = min(ENTROPY, 0.6 * math.log(logprobs.shape[1]))
    unit = logprobs / (logprobs.std(axis=1).mean() or 1)

    def miss(log_scale: float) -> float:
        return abs(float(entr(softmax(unit * math.exp(log_scale), axis=1)).sum(1).mean()) - wanted)

    scale = math.exp(minimize_scalar(miss, bounds=(-3, 4), method="bounded").x)
    return np.asarray(softmax(unit * scale, axis=1))


def sample_shares(logprobs: Array, shift: Array, temperature: float) -> Array:
    """Self-normalised importance weights of replies that were sampled before the shift."""
    shifted = logprobs + shift
    if not temperature and (spread := shifted.var(axis=1).mean()):
        shifted = shifted * math.sqrt(logprobs.var(axis=1).mean() / spread)
    return np.asarray(softmax(shifted - logprobs, axis=1))


def gain_between(before: Array, after: Array, scores: Array, span: float) -> Forecast:
    """From each reply's share. No problem can gain more than the share that moved, of a span."""
    moved = float(np.abs(after - before).sum(axis=1).mean()) / 2
    return Forecast.mean_of(((after - before) * scores).sum(axis=1), span, moved * span)


def agreement(logprobs: Array, scores: Array) -> Array:
    """Somers' D of each problem that has better and worse replies.

    It is 1 if the better reply of every pair is the likelier one, and 0 by chance.
    """
    better = scores[:, :, None] > scores[:, None]  # [problems, replies, replies]
    signs = np.sign(logprobs[:, :, None] - logprobs[:, None])
    pairs = better.sum(axis=(1, 2))
    return np.asarray((signs * better).sum(axis=(1, 2))[pairs > 0] / pairs[pairs > 0])
