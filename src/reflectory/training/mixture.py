"""Choosing each step's problems."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from reflectory.engine.prefix_tree import Indices
from reflectory.seeding import random_stream
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step


class Mixture:
    """An endless run of shuffled epochs. Weighted sources each have their own, and take turns."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        pools = defaultdict(list)
        for problem in problems:
            pools[problem.source if problem.weight else ""].append(problem)
        self.pools = sorted(pools.items())
        self.weights = [Fraction(str(pool[0].weight or 1)) for _, pool in self.pools]

    def choose(self, step: Step, round_number: int) -> list[Problem]:
        """A step's slice of the run. Each round has a run of its own."""
        count, chosen = step.training.prompts_per_step, []
        for draw in range(step.number * count, (step.number + 1) * count):
            source, earlier_draws = self._turn(draw)
            name, pool = self.pools[source]
            epoch, index = divmod(earlier_draws, len(pool))
            labels = (step.phase_seed, round_number, epoch, *filter(None, [name]))
            chosen.append(pool[_shuffled_epoch(len(pool), *labels)[index]])
        return chosen

    def _turn(self, draw: int) -> tuple[int, int]:
        """Each source takes its share, evenly spaced, of the draws that earlier ones leave."""
        for source, weight in enumerate(self.weights[:-1]):
            share = weight / sum(self.weights[source:])
            taken = math.floor(draw * share)
            if math.floor((draw + 1) * share) > taken:
                return source, taken
            draw -= taken
        return len(self.weights) - 1, draw


@lru_cache(maxsize=64)
def _shuffled_epoch(problems: int, *labels: int | str) -> Indices:
    return random_stream(*labels).permutation(problems)
