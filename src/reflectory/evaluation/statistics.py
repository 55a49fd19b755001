"""Estimates with 95% intervals. Scores are [seeds, problems] shares of right attempts."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

ERROR_RATE = 0.05
POWER = 0.8


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def pass_at_k(attempts: int, correct: int, k: int) -> float:
    """The chance that k of the attempts, drawn without replacement, include a right one."""
    return 1 - math.comb(attempts - correct, k) / math.comb(attempts, k)


def mean_of(values: ArrayLike, at_least: float = -math.inf) -> Estimate | None:
    """A t interval, for what is not a share. None for fewer than two values."""
    found = np.asarray(values, dtype=float)
    if len(found) < 2:
        return None
    mean, noise = float(found.mean()), _Noise(float(found.var(ddof=1)), len(found), [])
    reach = noise.quantile() * math.sqrt(noise.variance)
    return Estimate(mean, max(mean - reach, at_least), mean + reach)


def accuracy(scores: ArrayLike) -> Estimate:
    """Wilson's interval, for as many yes-or-no trials as would be this noisy."""
    table = np.atleast_2d(np.asarray(scores, dtype=float))
    share, problems = float(table.mean()), table.shape[1]
    # One imagined problem of the widest spread keeps near-equal scores from looking certain.
    spread = (problems * table.mean(0).var() + share * (1 - share)) / (problems + 1)
    noise = _Noise(spread, problems, [_seed_noise(table)])
    variance, quantile = noise.variance, noise.quantile()
    trials = share * (1 - share) / variance if variance else problems
    pull = quantile**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - reach, share), 0), min(max(centre + reach, share), 1))


def paired_gain(scores: ArrayLike, baseline: ArrayLike, comparisons: int = 1) -> Estimate:
    """A t interval on the difference, problem by problem.

    It is widened so that this many such intervals all hold at once (Bonferroni).
    """
    gain, noise = _difference(scores, baseline)
    reach = noise.quantile(comparisons) * math.sqrt(noise.variance)
    return Estimate(gain, max(gain - reach, -1), min(gain + reach, 1))


def problems_needed(
    scores: ArrayLike, baseline: ArrayLike, size: float, comparisons: int = 1
) -> int | None:
    """To find a true difference of this size four times in five. None if it takes more seeds."""
    _, noise = _difference(scores, baseline)
    problems = 8
    while problems < 10**8:
        larger = replace(noise, problems=problems)
        if (larger.quantile(comparisons) + ndtri(POWER)) * math.sqrt(larger.variance) <= size:
            return problems
        problems += 10 ** max(len(str(problems)) - 2, 0)  # two digits are all that it is good for
    return None


@dataclass(frozen=True)
class _SeedNoise:
    added: float = 0  # to the variance of the mean, beyond luck on single problems
    luck: float = 0  # the variance from that, on one problem. The problems' spread includes it.
    freedom: int = 1


@dataclass(frozen=True)
class _Noise:
    """Of a mean over problems and seeds."""

    spread: float  # the variance between problems
    problems: int
    of_seeds: list[_SeedNoise]

    @property
    def variance(self) -> float:
        return self.spread / self.problems + sum(seeds.added for seeds in self.of_seeds)

    def quantile(self, comparisons: int = 1) -> float:
        """Of the t distribution, with Welch-Satterthwaite degrees of freedom."""
        own = max(self.problems - 1, 1)
        doubt = (self.spread / self.problems) ** 2 / own
        for seeds in self.of_seeds:
            # Luck can hide seed noise. Far in the tails, the interval must allow for that.
            hidden = seeds.luck / self.problems if comparisons > 1 else 0
            doubt += (seeds.added + hidden) ** 2 / seeds.freedom
        freedom = self.variance**2 / doubt if doubt else own
        return float(stdtrit(freedom, 1 - ERROR_RATE / 2 / comparisons))


def _difference(scores: ArrayLike, baseline: ArrayLike) -> tuple[float, _Noise]:
    ours, theirs = (np.atleast_2d(np.asarray(side, dtype=float)) for side in (scores, baseline))
    by_problem = ours.mean(0) - theirs.mean(0)
    # Half an imagined win and half a loss: few disagreements must not give a zero-width interval.
    spread = float(by_problem.var()) + 1 / len(by_problem)
    of_seeds = [_seed_noise(ours), _seed_noise(theirs)]
    return float(by_problem.mean()), _Noise(spread, len(by_problem), of_seeds)


def _seed_noise(table: NDArray[np.float64]) -> _SeedNoise:
    seeds, problems = table.shape
    if seeds == 1 or problems == 1:
        return _SeedNoise()
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    luck = float((residuals**2).sum()) / ((seeds - 1) * (problems - 1))
    added = max(float(table.mean(1).var(ddof=1)) - luck / problems, 0)
    return _SeedNoise(added / seeds, luck / seeds, seeds - 1)
