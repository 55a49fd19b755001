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
from reflectory.training.losses.distillation import by_domain, sampled_opd
from reflectory.training.objective import Objective, Phase, Setup, WeightSlots
from reflectory.training.settings import Training


class Copd(Grpo):
    """Train an expert for each domain, let them teach each other as they go, and merge them."""

    paper: ClassVar[str] = "arXiv:2604.27083"
    offers: ClassVar[frozenset[Hook]] = frozenset()

    name: str = "copd"
    branches: Domains = Field(min_length=2)
    """Two or more domains. The first exchanges with all, and the others only with it."""
    rl_steps: PositiveInt = 15
    """Steps of GRPO on a branch's own problems, in each round."""
    opd_steps: NonNegativeInt = 10
    """Steps of distillation from its peers, in each round."""
    peer_weight: PositiveFloat = 1.0
    """Of the peers' signal: the paper's beta."""

    @model_validator(mode="after")
    def _branches_differ(self) -> Self:
        if len(set(self.branches)) < len(self.branches):
            raise ValueError("each domain may have only one branch")
        return self

    def phases(self, training: Training) -> list[Phase]:
        """Each branch takes `training.steps`. Its weights are set aside while the others run."""
        stretches, left = list[tuple[str, int]](), training.steps
        while left:
            for kind, steps in (("rl", self.rl_steps), ("opd", self.opd_steps)):
                stretches += [(kind, min(steps, left))] if steps and left else []
                left -= min(steps, left)
        phases: list[Phase] = []
        latest = dict.fromkeys(self.branches, "base")
        for turn, (kind, steps) in enumerate(stretches):
            kept = {domain: f"{kind}_{place}" for place, domain in enumerate(self.branches)}
            for domain in self.branches:
                peers = {d: latest[d] for d in self._peers(domain) if kind == "opd"}
                is_last = (turn + 1, domain) == (len(stretches), self.branches[-1])
                slots = WeightSlots(
                    start_kept_as=None if phases else "base",
                    starts_from=latest[domain],
                    reads=tuple(peers.values()),
                    kept_as=kept[domain],
                    ends_as_mean_of=tuple(kept.values()) if is_last else (),
                )
                build = partial(self._exchange, peers) if peers else partial(self._alone, domain)
                stretch = training.stretch(steps, len(self.branches))
                phases.append(Phase(self.name, build, stretch, slots, f"{domain} {turn}"))
            latest = kept
        return phases

    def _peers(self, domain: str) -> tuple[str, ...]:
        return self.branches[1:] if domain == self.branches[0] else self.branches[:1]

    def _alone(self, domain: str, setup: Setup) -> Objective:
        return self.objective(setup.on(of_domains(setup.problems, [domain])))

    def _exchange(self, peers: Mapping[str, str], setup: Setup) -> Objective:
        teacher_of = by_domain({d: View(setup.saved_weights[name]) for d, name in peers.items()})
        return Objective(
            of_domains(setup.problems, [*peers]),
            (sampled_opd(teacher_of, self.clip_low, self.clip_high),),
            self.rollouts,
            shapers=(lambda _, r: TokenRewards(self.peer_weight * r.values, r.mask),),
        )
