"""The shape of a method: which parts the loop calls, and in what order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from reflectory.engine.model import LanguageModel
from reflectory.engine.resources import Resources
from reflectory.engine.scorer import Distribution
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.tasks.problems import Problem
from reflectory.training.aggregation import Aggregation, token_mean
from reflectory.training.batch import Batch, Step
from reflectory.training.mixture import Mixture
from reflectory.training.rollouts import Source, on_policy
from reflectory.training.settings import Training


@dataclass(frozen=True)
class Signal:
    """One loss term, bound to a batch."""

    name: str
    # The policy's distributions at some of the batch's positions -> a loss for each.
    loss: Callable[[Distribution, Tensor], Tensor]
    mask: Tensor  # positions that count, in the sum and in its denominator
    aggregation: Aggregation = token_mean
    weight: float = 1.0
    # Positions known to have no gradient. They still count, but need not be computed.
    silent: Tensor | None = None
    # What each written token earns, above 0 if it is to become likelier. Only probes and the
    # report read it.
    rewards: Callable[[], Tensor] | None = None
    from_grader: bool = False  # then it goes without saying that right answers earn more


Term = Callable[[Batch], Signal]
Guide = Callable[[Step, list[Request]], list[Request]]
Review = Callable[[Step, list[Trajectory]], list[Trajectory]]


@dataclass(frozen=True)
class Objective:
    problems: Sequence[Problem]
    terms: tuple[Term, ...]
    rollouts: int = 1  # per prompt
    guides: tuple[Guide, ...] = ()  # add private context before the rollout
    source: Source = on_policy
    reviews: tuple[Review, ...] = ()  # add hindsight after it
    snapshot: "Snapshot | None" = None

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.problems)

    def collect(self, step: Step) -> list[Trajectory]:
        def draw(round_number: int) -> list[Request]:
            chosen = self.mixture.choose(step, round_number)
            requests = [
                Request(problem, group)
                for group, problem in enumerate(chosen, round_number * len(chosen))
                for _ in range(self.rollouts)
            ]
            for guide in self.guides:
                requests = guide(step, requests)
            return requests

        trajectories = self.source(step, draw)
        for review in self.reviews:
            trajectories = review(step, trajectories)
        return trajectories


@dataclass(frozen=True)
class Setup:
    """What a method has to hand when a phase begins."""

    policy: LanguageModel
    problems: Sequence[Problem]
    resources: Resources
    # The entry that the policy is still equal to, which another role may need as well.
    start_name: str | None = None

    @cached_property
    def start(self) -> LanguageModel:
        """The policy as it was when the phase began. Ask for it while building the objective."""
        if self.start_name:
            return self.resources.model(self.start_name)
        return self.resources.snapshot(self.policy)

    def answered_problems(self, needed_by: str) -> list[Problem]:
        answered = [problem for problem in self.problems if problem.answer is not None]
        if not answered:
            raise ReflectoryError(f"{needed_by} needs answers, and no training problem has one.")
        return answered


@dataclass
class Snapshot:
    """A frozen copy of the policy. The loop renews it every so many steps, and checkpoints it."""

    setup: Setup
    every: int

    @cached_property
    def model(self) -> LanguageModel:
        return self.setup.resources.snapshot(self.setup.policy)

    def renew(self) -> None:
        vars(self).pop("model", None)
        self.model  # noqa: B018


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one objective and a fresh optimiser."""

    method: str
    build: Callable[[Setup], Objective] = field(repr=False)
    training: Training
