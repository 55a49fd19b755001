"""The sources that turn requests into trajectories."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from reflectory.engine.attention.prefix_tree import Indices
from reflectory.engine.generation.episodes import append_turns, roll_out, with_prompt
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.seeding import random_stream
from reflectory.tasks.problems import UNFINISHED, Problem
from reflectory.training.batch import Step, rows_by_group


class PromptSampler:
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


Guide = Callable[[Step, list[Request]], list[Request]]
Sampler = Callable[[Step, list[Request], int], list[Trajectory]]  # the last is a seed


def generate_with_policy(step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
    return roll_out(step.policy, requests, step.training.sampling, seed)


@dataclass(frozen=True)
class Rollouts:
    """What a source works with."""

    step: Step
    mixture: PromptSampler
    rollouts: int
    guides: Sequence[Guide]
    sampler: Sampler

    def __call__(self, round_number: int) -> list[Request]:
        """Round 0 gives the step's requests; later ones give more, in groups of their own."""
        chosen = self.mixture.choose(self.step, round_number)
        return self.ask(dict(enumerate(chosen, round_number * len(chosen))), self.rollouts)

    def ask(self, groups: Mapping[int, Problem], rollouts: int) -> list[Request]:
        requests = [Request(p, group) for group, p in groups.items() for _ in range(rollouts)]
        for guide in self.guides:
            requests = guide(self.step, requests)
        return requests

    def sample(self, requests: list[Request], round_number: int) -> list[Trajectory]:
        seed = self.step.seed("rollouts", round_number)
        return logged(self.step, self.sampler(self.step, requests, seed)) if requests else []


RolloutSource = Callable[[Step, Rollouts], list[Trajectory]]


def on_policy(step: Step, draw: Rollouts, round_number: int = 0) -> list[Trajectory]:
    return draw.sample(draw(round_number), round_number)


def logged(step: Step, trajectories: list[Trajectory]) -> list[Trajectory]:
    """Log what was sampled, and return those that can be learnt from."""
    kept = without_faults(trajectories)
    step.log("reward", *(t.reward for t in kept if t.reward is not None))
    step.log("length", *(len(t.trained_positions) for t in trajectories))
    step.log("truncated", *(t.ending is Ending.TRUNCATED for t in trajectories))
    step.log("grading_faults", *(t.grading_fault is not None for t in trajectories))
    episodes = [t for t in trajectories if t.dialogue]
    step.log("turns", *(len(t.trained_turns) for t in episodes))
    step.log("invalid_actions", *(len(t.invalid_turns) for t in episodes))
    for ending in UNFINISHED:
        step.log(ending, *(t.ending.value == ending for t in episodes))
    return kept


def without_faults(trajectories: list[Trajectory]) -> list[Trajectory]:
    """One that could not be graded is not known to be wrong, so no method sees it at all.

    A group may therefore be smaller than was asked for, or missing.
    """
    return [trajectory for trajectory in trajectories if not trajectory.grading_fault]


def demonstrations(step: Step, draw: Rollouts) -> list[Trajectory]:
    """Each problem's written solution, as if the policy had replied with it."""
    return [demonstrated(step, request, request.problem) for request in draw(0)]


def demonstrated(step: Step, request: Request, solved: Problem) -> Trajectory:
    assert solved.solution is not None
    turns = solved.dialogue[:-1] or [solved.solution]
    body = append_turns(Trajectory(request), step.policy.chat, turns, Author.DEMONSTRATION)
    return with_prompt(step.policy, replace(body, text=solved.solution, dialogue=solved.dialogue))


@dataclass(frozen=True)
class MixedSource:
    """Take a whole step from `other` with probability `other_share`."""

    usual: RolloutSource
    other: RolloutSource
    other_share: float

    def __call__(self, step: Step, draw: Rollouts) -> list[Trajectory]:
        use_other = step.random("source").random() < self.other_share
        return (self.other if use_other else self.usual)(step, draw)


@dataclass(frozen=True)
class DynamicSampling:
    """Discard groups whose rewards are all equal, and sample more until the batch is full."""

    max_rounds: int

    def __call__(self, step: Step, draw: Rollouts) -> list[Trajectory]:
        wanted = step.training.prompts_per_step
        kept: list[list[Trajectory]] = []
        for round_number in range(self.max_rounds):
            sampled = on_policy(step, draw, round_number)
            for rows in rows_by_group(t.request.group for t in sampled):
                if len({sampled[row].reward for row in rows}) > 1:
                    kept.append([sampled[row] for row in rows])
            if len(kept) >= wanted:
                break
        step.log("batch_filled", min(len(kept) / wanted, 1))
        return [trajectory for group in kept[:wanted] for trajectory in group]
