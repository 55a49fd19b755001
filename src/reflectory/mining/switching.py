"""Series of vectors that switch among a few linear regimes, fitted by EM.

s_t is a Markov chain with the matrix A;   z_t ~ Normal(M_s z_(t-1) + b_s, C_s)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.vq import kmeans2

Array = np.ndarray
RIDGE = 1e-3  # keeps a regime with few steps from fitting them exactly


@dataclass(frozen=True)
class Switching:
    first: Array  # [regimes]: the chance of each at the first move
    switches: Array  # [regimes, regimes]: A
    moves: Array  # [regimes, size + 1, size]: M, and b in the last row
    spreads: Array  # [regimes, size, size]: C

    @classmethod
    def fitted(cls, series: Sequence[Array], regimes: int, rounds: int, seed: int) -> Self:
        """Each series is [steps, size], with two steps or more."""
        # EM stays near its start, and regimes may differ in where steps lie or in how far they go.
        places = np.concatenate([one[1:] for one in series])
        lengths = np.concatenate([np.linalg.norm(np.diff(one, axis=0), axis=1) for one in series])
        starts = (
            kmeans2(places, regimes, minit="++", missing="warn", seed=seed % 2**32)[1],
            lengths.argsort().argsort() * regimes // len(lengths),
        )
        fits = (cls._from_labels(series, labels, regimes, rounds) for labels in starts)
        return max(fits, key=lambda fit: sum(map(fit.log_likelihood, series)))

    @classmethod
    def _from_labels(
        cls, series: Sequence[Array], labels: Array, regimes: int, rounds: int
    ) -> Self:
        shares = np.split(np.eye(regimes)[labels], np.cumsum([len(one) - 1 for one in series])[:-1])
        switched = np.sum([own[:-1].T @ own[1:] for own in shares], 0)
        for _ in range(rounds):
            model = cls._most_likely(series, shares, switched)
            shares, counts = zip(*map(model.posterior, series), strict=True)
            switched = np.sum(counts, 0)
        return model

    @classmethod
    def _most_likely(
        cls, series: Sequence[Array], shares: Sequence[Array], switched: Array
    ) -> Self:
        before = np.concatenate([_with_ones(one[:-1]) for one in series])
        after, moves, spreads = np.concatenate([one[1:] for one in series]), [], []
        for weights in np.concatenate(shares).T:
            weighted = before.T * weights
            gram = weighted @ before + RIDGE * np.eye(before.shape[1])
            moves.append(np.linalg.solve(gram, weighted @ after))
            missed = after - before @ moves[-1]
            spread = (missed.T * weights) @ missed / (weights.sum() + RIDGE)
            spreads.append(spread + RIDGE * np.eye(len(spread)))
        first, switched = np.sum([own[0] for own in shares], 0) + RIDGE, switched + RIDGE
        switches = switched / switched.sum(1, keepdims=True)
        return cls(first / first.sum(), switches, np.array(moves), np.array(spreads))

    def _log_densities(self, series: Array) -> Array:
        """[moves, regimes], up to a constant."""
        missed = series[1:] - _with_ones(series[:-1]) @ self.moves  # [regimes, moves, size]
        distances = (missed * np.linalg.solve(self.spreads, missed.mT).mT).sum(-1)
        logs: Array = -0.5 * (distances + np.linalg.slogdet(self.spreads)[1][:, None]).T
        return logs

    def log_likelihood(self, series: Array) -> float:
        """Up to a constant."""
        total, expected = 0.0, self.first
        for logs in self._log_densities(series):
            joint = expected * np.exp(logs - logs.max())
            total += logs.max() + np.log(joint.sum())
            expected = _normalised(joint) @ self.switches
        return total

    def posterior(self, series: Array) -> tuple[Array, Array]:
        """[moves, regimes] of each regime's chance, and [regimes, regimes] of expected switches."""
        logs = self._log_densities(series)
        fits = np.exp(logs - logs.max(1, keepdims=True))  # [moves, regimes]
        forward, backward = np.empty_like(fits), np.ones_like(fits)
        for t, fit in enumerate(fits):
            forward[t] = _normalised((forward[t - 1] @ self.switches if t else self.first) * fit)
        switched = np.zeros_like(self.switches)
        for t in reversed(range(len(fits) - 1)):
            onward = self.switches * fits[t + 1] * backward[t + 1]
            backward[t] = _normalised(onward.sum(1))
            switched += _normalised(forward[t][:, None] * onward)
        both = forward * backward
        return both / both.sum(1, keepdims=True), switched

    @property
    def stays(self) -> Array:
        """[regimes]: the mean number of steps for which each lasts."""
        stays: Array = 1 / (1 - self.switches.diagonal())
        return stays


def _with_ones(rows: Array) -> Array:
    return np.hstack([rows, np.ones((len(rows), 1))])


def _normalised(weights: Array) -> Array:
    shares: Array = weights / weights.sum()
    return shares
