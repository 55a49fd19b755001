"""ReflectRL: learning from an expert's failed attempts (arXiv:2608.03972).

    tau  = clip((t - t0) / (t1 - t0), 0, 1)                         `ReflectRl.share`
    g    = low + (high - low) * (1 + cos(pi * tau)) / 2             `ReflectRl.share`
    K    = floor(g * N + 1/2) of N rollouts get a golden negative   `ReflectRl.show_negatives`
    loss = the host's loss, unchanged                               `ReflectRl.attach`

A golden negative is an expert's wrong solution to the same problem. It is shown with a request to
repair it, and is never a target. On an RL host the policy reads it, and N is the size of a group.
On a distillation host only the teacher reads it, and N is the size of the batch.

t is the share of the steps that are done. t0 and t1 are `transition_start` and `transition_end`,
and low and high are `share_low` and `share_high`.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import POLICY, TEACHER, Request
from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Hook
from reflectory.mining.golden_negatives import read_negatives
from reflectory.progress import note
from reflectory.settings import Names
from reflectory.tasks.prompts import ContextBank, with_placeholders
from reflectory.training.batch import Step, rows_by_group
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval


class ReflectRl(Attachment):
    """ReflectRL shows an expert's failed attempt in a falling share of the rollouts."""

    paper: ClassVar[str] = "arXiv:2608.03972"
    removes: ClassVar[tuple[Hook, ...]] = (Hook.POLICY_GUIDANCE, Hook.TEACHER_GUIDANCE)

    name: str = "reflect_rl"
    negatives: Annotated[str, Names("golden_negatives")]
    """The entry of `mined`, of kind `golden_negatives`, that holds the expert's failed attempts."""
    prompt: Annotated[str, with_placeholders("question", "attempt")] = (
        "{question}\n\nThis earlier attempt is wrong:\n{attempt}\n\n"
        "Find its mistake, put it right and give the answer."
    )
    """The prompt that shows a failed attempt and asks for its repair. It must contain `{question}`
    and `{attempt}`."""
    share_high: UnitInterval = 0.5
    """The share of rollouts that are shown a failed attempt before the transition starts."""
    share_low: UnitInterval = 0.0
    """The share of rollouts that are shown a failed attempt after the transition ends."""
    transition_start: UnitInterval = 0.1
    """The fraction of the training steps after which the share starts to fall."""
    transition_end: UnitInterval = 0.8
    """The fraction of the training steps by which the share has fallen to `share_low`."""

    @model_validator(mode="after")
    def _can_attach(self) -> Self:
        if not self.host.hooks & {*self.removes}:
            raise ValueError(
                f"reflect_rl cannot attach to {self.host.name}: it has no place for a golden "
                "negative, in the prompt of its policy or of its teacher"
            )
        if self.transition_start >= self.transition_end or self.share_low > self.share_high:
            raise ValueError("needs transition_start < transition_end and share_low <= share_high")
        return self

    def share(self, training_done: float) -> float:
        span = self.transition_end - self.transition_start
        tau = min(max((training_done - self.transition_start) / span, 0), 1)
        low, high = self.share_low, self.share_high
        return low + (high - low) * (1 + math.cos(math.pi * tau)) / 2

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        texts = read_negatives(resources.folder(self.negatives))
        own = ContextBank("reflection_advantage", texts, self.prompt, "attempt")
        return [own, *super().context_banks(resources)]

    def attach(self, host: Objective, setup: Setup) -> Objective:
        bank = self.context_banks(setup.resources)[0]
        if not bank.texts:
            raise ReflectoryError(
                f"'{self.negatives}' kept no golden negatives. See its counts.json for why, and "
                "trace more problems or samples, or give the expert more tokens."
            )
        covered = sum(problem.id in bank.texts for problem in host.problems)
        if covered < len(host.problems) / 2:
            note(
                f"Only {covered:,} of {len(host.problems):,} problems have a golden negative, and "
                "the others never reflect. To train on those alone, as the paper does, set "
                f"`negatives: {self.negatives}` on this arm and on its baseline."
            )
        return replace(host, guides=(*host.guides, partial(self.show_negatives, bank)))

    def show_negatives(
        self, bank: ContextBank, step: Step, requests: list[Request]
    ) -> list[Request]:
        reader = POLICY if Hook.POLICY_GUIDANCE in self.host.hooks else TEACHER
        share = self.share(step.number / step.training.steps)
        # The policy reflects in a share of each group, and a teacher in a share of the batch.
        pools = rows_by_group(r.group if reader == POLICY else 0 for r in requests)
        shown = list(requests)
        for pool in pools:
            eligible = [row for row in pool if requests[row].problem.id in bank.texts]
            for row in eligible[: math.floor(len(pool) * share + 0.5)]:
                request = requests[row]
                texts = bank.texts[request.problem.id]
                text = texts[int(step.random("negative", request.group).integers(len(texts)))]
                shown[row] = request.showing(reader, bank.show(request.problem.question, text))
        step.log("reflective_share", *(reader in request.contexts for request in shown))
        return shown
