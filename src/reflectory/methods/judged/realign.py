"""TRACE: old preference pairs, sorted again under new rules (arXiv:2511.02623).

    the old winner complies:  L = retain_weight * KL(ref || p) on its tokens      `Realign.retained`
    only the loser complies:  L = w * -ln sigmoid(beta * (s(loser) - s(winner)))  `Realign.losses`
    neither complies:         L = w * sum of -2/beta * ln sigmoid(-beta * s(y))   `Realign.losses`
    w = max(0, gradient of L . gradient of DPO's loss on trusted pairs)           `Realign.impacts`

p is the policy, ref is the policy when the phase began, and s(y) is a reply's ln p - ln ref. A
judge says which replies comply. The weights w are taken at the start, and average 1 in a case.
"""

from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn.functional import logsigmoid

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Request
from reflectory.methods.repair.dpo import Dpo, preference_loss, preference_term, with_rejected
from reflectory.methods.triage import RULES_PROMPT, Triaged, case_of, scaled, surest, triaged
from reflectory.mining.verdicts import JudgeModel
from reflectory.mining.writers import TextGenerator
from reflectory.tasks.prompts import with_placeholders
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.divergences import kl
from reflectory.training.losses.pairs import pair_term
from reflectory.training.losses.signals import LossBatch, Signal, Term, sequence_sum
from reflectory.training.objective import Gradient, Objective, Setup, one_batch
from reflectory.training.rollouts import demonstrated, demonstrations


class Realign(Dpo):
    """TRACE keeps, inverts or suppresses each old pair, as a judge reads the new rules."""

    paper: ClassVar[str] = "arXiv:2511.02623"
    has_own_plan: ClassVar[bool] = True

    name: str = "realign"
    rules: str = Field(pattern=r"\S")
    """The text of the new rules that replies have to follow."""
    judge: TextGenerator
    """The model or endpoint that says whether a reply follows them."""
    judge_prompt: Annotated[str, with_placeholders("rules", "response")] = RULES_PROMPT
    """The question to the judge, to which yes means that the reply complies. It must contain
    `{rules}` and `{response}`, and may contain `{conversation}` or `{question}`."""
    retain_weight: NonNegativeFloat = 1.0
    """The weight of the KL penalty on the winners that still comply."""
    trusted: NonNegativeInt = 16
    """The number of pairs, those that the judge tells apart most surely, whose gradient the others
    are weighted by. With 0, every pair has the weight 1."""

    def objective(self, setup: Setup) -> Objective:
        judge, start = JudgeModel(self.judge, setup.resources), View(setup.start)
        pairs = triaged(self.usable(setup), judge, self.judge_prompt, self.rules)
        terms = partial(self.conflicts, start), partial(self.retained, start)
        plan = partial(self.impacts, start, pairs) if self.trusted else None
        return Objective(pairs, terms, source=demonstrations, reviews=(with_rejected,), plan=plan)

    def conflicts(self, start: View, batch: Batch) -> Signal:
        pairs, known = [*map(case_of, batch.trajectories[::2])], batch.step.memory.get("impacts")
        weights = [p.is_in_conflict * (known.get(str(p.number), 0) if known else 1) for p in pairs]
        inverts = batch.mask.new_tensor([pair.case == "invert" for pair in pairs])
        losses = partial(self.losses, inverts, batch.sampler_logprobs.new_tensor(weights))
        return pair_term(batch, start, self.beta, losses)

    def losses(self, inverts: Tensor, weights: Tensor, log_ratios: Tensor) -> Tensor:
        suppressed = -2 / self.beta * logsigmoid(-self.beta * log_ratios).sum(-1)
        return weights * torch.where(inverts, preference_loss(-log_ratios, self.beta), suppressed)

    def retained(self, start: View, batch: Batch) -> Signal:
        cases = enumerate(map(case_of, batch.trajectories))
        is_kept = batch.spread([row % 2 == 0 and pair.case == "retain" for row, pair in cases])
        reference = batch.scores(start)

        def loss(policy: Distribution, at: Tensor) -> Tensor:
            return 2 * kl(reference.at(at).logprobs, policy.logprobs)  # a pair has two replies

        weight = self.retain_weight
        return Signal("retain", loss, batch.mask, sequence_sum, weight, zero_gradient=~is_kept)

    def impacts(
        self,
        start: View,
        pairs: list[Triaged],
        objective: Objective,
        step: Step,
        gradient: Gradient,
    ) -> list[LossBatch]:
        """The first step takes one gradient for each pair in conflict, before any update."""

        def gradient_on(some: list[Triaged], term: Term) -> Tensor:
            aside = step.aside({})
            chosen = [demonstrated(aside, Request(p, n), p) for n, p in enumerate(some)]
            return gradient([LossBatch.of(Batch(aside, with_rejected(aside, chosen)), [term])])

        if "impacts" not in step.memory:
            on_trusted = partial(preference_term, reference=start, beta=self.beta)
            aim = gradient_on(surest(pairs, self.trusted), on_trusted)
            own = partial(self.conflicts, start)
            found = {p: float(gradient_on([p], own) @ aim) for p in pairs if p.is_in_conflict}
            step.memory["impacts"] = scaled({pair: max(one, 0) for pair, one in found.items()})
        return one_batch(objective, step, gradient)
