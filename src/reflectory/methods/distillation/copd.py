"""CoPD: co-evolving policy distillation (arXiv:2604.27083).

    repeat these two until each branch has taken its steps             `Copd.phases`
    rl_steps of GRPO's loss on branch k's own problems                 `Copd.rl_objective`
    opd_steps of PPO's loss on peer j's problems, with the advantage   `Copd.opd_objective`
        A = peer_weight * (ln p_j(y) - ln p_k(y))
    final weights = the mean of the branches' weights                  `Copd.phases`

Each domain has a branch, which is a copy of the starting model. p_k is the branch that is training,
as it was when it sampled the token y, and p_j is a frozen peer.
"""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from reflectory.engine.scorer import View
from reflectory.methods.base import Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.settings import Domains
from reflectory.tasks.problems import of_domains
from reflectory.training.batch import TokenRewards
from reflectory.training.losses.distillation import sampled_opd_term, teacher_by_domain
from reflectory.training.objective import Objective, Phase, Setup, WeightSlots
from reflectory.training.settings import Training


class Copd(Grpo):
    """CoPD trains an expert for each domain, lets them teach each other, and merges them."""

    paper: ClassVar[str] = "arXiv:2604.27083"
    offers: ClassVar[frozenset[Hook]] = frozenset()

    name: str = "copd"
    branches: Domains = Field(min_length=2)
    """Two or more domains, each of which gets its own branch of the model. The first branch
    exchanges with all the others, and they exchange only with it."""
    rl_steps: PositiveInt = 15
    """The number of GRPO steps that a branch takes on its own problems in each round."""
    opd_steps: NonNegativeInt = 10
    """The number of steps in which a branch distils from its peers in each round."""
    peer_weight: PositiveFloat = 1.0
    """The factor on the peers' token rewards, which is the paper's beta."""

    @model_validator(mode="after")
    def _branches_differ(self) -> Self:
        if len(set(self.branches)) < len(self.branches):
            raise ValueError("each domain may have only one branch")
        return self

    def phases(self, training: Training) -> list[Phase]:
        """Each branch takes `training.steps`. Its weights are saved while the others train."""
        schedule = self._schedule(training.steps)
        phases: list[Phase] = []
        latest = dict.fromkeys(self.branches, "base")
        for turn, (kind, steps) in enumerate(schedule):
            kept = {domain: f"{kind}_{place}" for place, domain in enumerate(self.branches)}
            for domain in self.branches:
                peers = {d: latest[d] for d in self._peers(domain) if kind == "opd"}
                is_last = (turn + 1, domain) == (len(schedule), self.branches[-1])
                slots = WeightSlots(
                    start_kept_as=None if phases else "base",
                    starts_from=latest[domain],
                    reads=tuple(peers.values()),
                    kept_as=kept[domain],
                    ends_as_mean_of=tuple(kept.values()) if is_last else (),
                )
                if peers:
                    build = partial(self.opd_objective, peers)
                else:
                    build = partial(self.rl_objective, domain)
                shortened = training.stretch(steps, len(self.branches))
                phases.append(Phase(self.name, build, shortened, slots, f"{domain} {turn}"))
            latest = kept
        return phases

    def _schedule(self, total: int) -> list[tuple[str, int]]:
        """The kind and the number of steps of each of a branch's phases."""
        schedule, left = [], total
        while left:
            for kind, steps in (("rl", self.rl_steps), ("opd", self.opd_steps)):
                if steps := min(steps, left):
                    schedule.append((kind, steps))
                    left -= steps
        return schedule

    def _peers(self, domain: str) -> tuple[str, ...]:
        return self.branches[1:] if domain == self.branches[0] else self.branches[:1]

    def rl_objective(self, domain: str, setup: Setup) -> Objective:
        return self.objective(setup.on(of_domains(setup.problems, [domain])))

    def opd_objective(self, peers: Mapping[str, str], setup: Setup) -> Objective:
        teachers = {domain: View(setup.saved_weights[name]) for domain, name in peers.items()}
        teacher_of = teacher_by_domain(teachers)
        return Objective(
            of_domains(setup.problems, [*peers]),
            (lambda batch: sampled_opd_term(batch, teacher_of, self.clip_low, self.clip_high),),
            self.rollouts,
            shapers=(lambda _, r: TokenRewards(self.peer_weight * r.values, r.mask),),
        )
