"""Differences between models, with intervals that all hold at once."""

from collections.abc import Iterator, Mapping
from itertools import combinations

from reflectory.evaluation.scores import Scores
from reflectory.evaluation.statistics import ERROR_RATE, Estimate, Standard, pooled_seed_noise

# The part of the error rate for gains over a start and its rival, which are the first question.
FOR_GAINS = 0.8


class Comparisons:
    """All that one report makes: each trained model against its start, its rival and each other.

    They share one error rate (a weighted Bonferroni correction), so the chance that any of their
    intervals misses the truth is at most that rate.
    """

    def __init__(
        self,
        scores: Mapping[str, Mapping[str, Scores]],
        starts: Mapping[str, str],
        rivals: Mapping[str, Mapping[str, Scores]] | None = None,
        further_pairs: int = 0,
    ) -> None:
        """`scores` are by name and benchmark. `starts` names each trained model's start, and
        `rivals` has the scores of some starts with their rival prompts. `further_pairs` are
        held to the standard of a pair, as a strategy and a vote at like cost are."""
        self.scores, self.starts, self.rivals = scores, starts, rivals or {}
        self.benchmarks = list(next(iter(scores.values())))
        gains = len(starts) * len(self.benchmarks)
        pairs = gains * (len(starts) - 1) // 2 + further_pairs
        # To claim a win over both would take no correction. But the report also gives the upper
        # end, and says when a prompt is clearly better, and either interval could be wrong there.
        gains += sum(len(self.rivals.get(start, ())) for start in starts.values())
        self.count = gains + pairs
        self._of_a_gain = ERROR_RATE * (FOR_GAINS if pairs else 1) / max(gains, 1)
        self._of_a_pair = ERROR_RATE * (1 - FOR_GAINS) / pairs if pairs else self._of_a_gain
        self._seed_noise = {
            benchmark: pooled_seed_noise(scores[name][benchmark].least for name in starts)
            for benchmark in self.benchmarks
        }

    def standard(self, first: str, second: str, benchmark: str) -> Standard:
        is_a_gain = self.starts.get(first) == second or self.starts.get(second) == first
        error_rate = self._of_a_gain if is_a_gain else self._of_a_pair
        return Standard(error_rate, self._seed_noise[benchmark])

    def difference(self, first: str, second: str, benchmark: str) -> Estimate:
        standard = self.standard(first, second, benchmark)
        return self.scores[first][benchmark].gain_over(self.scores[second][benchmark], standard)

    def over_rival(self, name: str, benchmark: str) -> Estimate:
        """Over the start with the better of its two prompts: the plain one, and the rival."""
        start = self.starts[name]
        both = self.scores[start][benchmark], self.rivals[start][benchmark]
        standard = self.standard(name, start, benchmark)
        return self.scores[name][benchmark].gain_over_best(*both, standard=standard)

    def pairs(self) -> Iterator[tuple[str, str, str]]:
        """Every two trained models on each benchmark, ranked, with the better one first."""
        for benchmark in self.benchmarks:
            ranked = sorted(self.starts, key=lambda name: -self.scores[name][benchmark].value)
            yield from ((first, second, benchmark) for first, second in combinations(ranked, 2))
