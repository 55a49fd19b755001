"""PATS: training with a bank of tips that shrinks as the policy improves (arXiv:2607.21419).

    y    ~ p(. | x, the tips of x's domain)                                   `TipBanks.show`
    e    = e + success_rate_weight * (the step's success rate - e)            `TipBanks.revise`
    mode = prune if the bank is full, else compress if e >= 0.85,             `BankRules.mode`
           else revise if e >= 0.3, else expand
    a reviewer edits the tips, and adds 0, 0, 1 or 2 at most in those modes   `BankRules.edited`
    loss = GRPO's loss                                                        `Grpo.loss_term`

p is the policy, x is a problem, and y is an episode. Each domain has its own bank of tips and its
own moving average e, which starts at 0. Evaluation shows no tips.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import POLICY, Request, Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.mining.writers import ShortSampling, write_lines
from reflectory.settings import Names
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.prompts import Context, in_context, with_placeholders
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import UnitInterval

Mode = Literal["expand", "revise", "compress", "prune"]

ADDITIONS: dict[Mode, int] = {"expand": 2, "revise": 1, "compress": 0, "prune": 0}
_EDIT = re.compile(
    r"^[-* ]*(?:(add)\b:?|(update|delete) +(\d{1,4})\b[:.]?) *(.*?) *$",
    re.IGNORECASE | re.MULTILINE,
)


class Pats(Grpo):
    """PATS is GRPO with a bank of tips in the prompt, which shrinks as the policy improves."""

    paper: ClassVar[str] = "arXiv:2607.21419"
    offers: ClassVar[frozenset[Hook]] = REINFORCING

    name: str = "pats"
    reviewer: Annotated[str | None, Names("model")] = None
    """The model that edits the tips. By default, the policy edits them."""
    prompt: Annotated[str, with_placeholders("question", "tips")] = "{question}\n\nTips:\n{tips}"
    """The training prompt that shows the tips. It must contain `{question}` and `{tips}`."""
    review_prompt: Annotated[str, with_placeholders("failure")] = (
        "Task: {question}\n\nA success:\n{success}\n\nA failure:\n{failure}\n\nTips so far:\n{tips}"
        "\n\nNow {mode} the tips. One edit a line: add TIP, update NUMBER TIP or delete NUMBER."
    )
    """The prompt that asks the reviewer for edits. It must contain `{failure}`, and may contain
    `{question}`, `{success}`, `{tips}` and `{mode}`."""
    sampling: ShortSampling = ShortSampling()
    """The sampling settings with which the reviewer writes its edits."""
    max_tips: PositiveInt = 30
    """The most tips that one domain's bank may hold."""
    max_tip_tokens: PositiveInt = 2000
    """The total number of tokens at which one domain's bank counts as full."""
    max_edits: NonNegativeInt = 4
    """The most edits that are taken from one review."""
    success_rate_weight: UnitInterval = 0.1
    """The weight of the latest step in the moving average of the success rate."""

    def objective(self, setup: Setup) -> Objective:
        reviewer = setup.resources.model(self.reviewer) if self.reviewer else setup.policy
        banks = TipBanks(self, reviewer)
        return replace(super().objective(setup), guides=(banks.show,), reviews=(banks.revise,))


@dataclass(frozen=True)
class BankRules:
    """How a bank of tips may change in one review."""

    max_tips: int
    max_tip_tokens: int
    max_edits: int
    count_tokens: Callable[[str], int]

    def mode(self, tips: Sequence[str], success: float) -> Mode:
        if len(tips) >= self.max_tips or sum(map(self.count_tokens, tips)) >= self.max_tip_tokens:
            return "prune"
        return "compress" if success >= 0.85 else "revise" if success >= 0.3 else "expand"

    def edited(self, tips: Sequence[str], review: str, mode: Mode) -> list[str]:
        """Numbers refer to the tips as the reviewer saw them, from 1. Other lines are ignored."""
        kept, added = dict(enumerate(tips, 1)), list[str]()
        for adds, verb, number, text in _EDIT.findall(visible_reply(review))[: self.max_edits]:
            if adds:
                added += [text] if text and text not in (*tips, *added) else []
            elif int(number) in kept and verb.casefold() == "delete":
                del kept[int(number)]
            elif int(number) in kept and text:
                grows = self.count_tokens(text) > self.count_tokens(kept[int(number)])
                if ADDITIONS[mode] or not grows:
                    kept[int(number)] = text
        result = list(dict.fromkeys([*kept.values(), *added[: ADDITIONS[mode]]]))
        if mode == "prune" and len(result) == len(tips):
            del result[0]  # the reviewer removed none, so the oldest goes
        return result[: self.max_tips]


@dataclass(frozen=True)
class TipBanks:
    """Shows and revises each domain's tips, which are kept in the step's memory."""

    settings: Pats
    reviewer: LanguageModel

    def show(self, step: Step, requests: list[Request]) -> list[Request]:
        banks, shown = step.memory.get("tips", {}), []
        for request in requests:
            problem = request.problem
            tips = "\n".join(banks.get(problem.domain, ()))
            context = in_context(self.settings.prompt, "tips", tips, question=problem.question)
            shown.append(request.showing(POLICY, context) if tips else request)
        return shown

    def revise(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        own, chat = self.settings, step.policy.chat
        rules = BankRules(own.max_tips, own.max_tip_tokens, own.max_edits, chat.count_tokens)
        banks, rates = (step.memory.setdefault(part, {}) for part in ("tips", "success"))
        for domain in sorted({t.request.problem.domain for t in episodes}) if own.max_edits else ():
            seen = [t for t in episodes if t.request.problem.domain == domain]
            rate, tips = rates.get(domain, 0), banks.get(domain, [])
            rate += own.success_rate_weight * (fmean(t.correct for t in seen) - rate)
            prompt = self._review_prompt(seen, tips, mode := rules.mode(tips, rate))
            [review] = write_lines(
                LocalGenerator(self.reviewer), [prompt], own.sampling, step.seed("review", domain)
            )
            banks[domain], rates[domain] = rules.edited(tips, review, mode), rate
        step.log("tips", sum(map(len, banks.values())))
        return episodes

    def _review_prompt(self, seen: list[Trajectory], tips: list[str], mode: Mode) -> Context:
        """A failure beside a success at the same task, as far as the batch has such a pair."""
        won = {t.request.group: t.text for t in seen if t.correct}
        worst = min(seen, key=lambda t: (t.correct, t.request.group not in won))
        return in_context(
            self.settings.review_prompt,
            "failure",
            "none" if worst.correct else worst.text,
            question=worst.request.problem.question,
            success=won.get(worst.request.group, "none"),
            tips="\n".join(f"{number}. {tip}" for number, tip in enumerate(tips, 1)) or "none",
            mode=mode,
        )
