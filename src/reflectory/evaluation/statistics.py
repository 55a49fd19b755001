"""Estimates with 95% intervals. Scores are [seeds, problems] shares of right attempts."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def pass_at_k(attempts: int, correct: int, k: int) -> float:
    """The chance that k of the attempts, drawn without replacement, include a right one."""
    return 1 - math.comb(attempts - correct, k) / math.comb(attempts, k)


def accuracy(scores: ArrayLike) -> Estimate:
    """Wilson's interval, for as many yes-or-no trials as would be this noisy."""
    table = np.atleast_2d(np.asarray(scores, dtype=float))
    share, problems = float(table.mean()), table.shape[1]
    # One imagined problem of the widest spread keeps near-equal scores from looking certain.
    spread = (problems * table.mean(0).var() + share * (1 - share)) / (problems + 1)
    variance, quantile = _with_seed_noise(table, spread / problems)
    trials = share * (1 - share) / variance if variance else problems
    pull = quantile**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - reach, share), 0), min(max(centre + reach, share), 1))


def paired_gain(scores: ArrayLike, baseline: ArrayLike) -> Estimate:
    """A t interval on the difference, problem by problem."""
    table = np.atleast_2d(np.asarray(scores, dtype=float)) - np.atleast_2d(baseline).mean(0)
    gain, problems = float(table.mean()), table.shape[1]
    # Half an imagined win and half a loss: few disagreements must not give a zero-width interval.
    spread = (problems * table.mean(0).var() + 1) / problems
    variance, quantile = _with_seed_noise(table, spread / problems)
    reach = quantile * math.sqrt(variance)
    return Estimate(gain, max(gain - reach, -1), min(gain + reach, 1))


def _with_seed_noise(table: NDArray[np.float64], problem_variance: float) -> tuple[float, float]:
    """The variance of the table's mean, and its t quantile (Welch-Satterthwaite)."""
    seeds, problems = table.shape
    seed_variance, freedom = 0.0, float(max(problems - 1, 1))
    if seeds > 1 and problems > 1:
        residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        # Seeds' means also differ by luck on single problems, which is counted already.
        luck = (residuals**2).sum() / ((seeds - 1) * (problems - 1) * problems)
        seed_variance = max(float(table.mean(1).var(ddof=1) - luck), 0) / seeds
    variance = float(problem_variance + seed_variance)
    if seed_variance:
        freedom = variance**2 / (problem_variance**2 / freedom + seed_variance**2 / (seeds - 1))
    return variance, float(stdtrit(freedom, UPPER_QUANTILE))
