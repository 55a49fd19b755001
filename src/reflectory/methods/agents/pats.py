"""A bank of short tips, which a reviewer changes a few edits at a time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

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


@dataclass(frozen=True)
class BankRules:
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
        if mode == "prune" and len(result) == len(
            tips
        ):  # the reviewer would not, so the oldest goes
            del result[0]
        return result[: self.max_tips]


class Pats(Grpo):
    """GRPO with a bank of tips in the prompt, which shrinks as the policy improves."""

    paper: ClassVar[str] = "arXiv:2607.21419"
    offers: ClassVar[frozenset[Hook]] = REINFORCING

    name: str = "pats"
    reviewer: Annotated[str | None, Names("model")] = None
    """The model that edits the tips. By default, the policy."""
    prompt: Annotated[str, with_placeholders("question", "tips")] = "{question}\n\nTips:\n{tips}"
    """With `{question}` and `{tips}`."""
    review_prompt: Annotated[str, with_placeholders("failure")] = (
        "Task: {question}\n\nA success:\n{success}\n\nA failure:\n{failure}\n\nTips so far:\n{tips}"
        "\n\nNow {mode} the tips. One edit a line: add TIP, update NUMBER TIP or delete NUMBER."
    )
    """The request, with `{failure}` and any of `{question}`, `{success}`, `{tips}`, `{mode}`."""
    sampling: ShortSampling = ShortSampling()
    """Of the review."""
    max_tips: PositiveInt = 30
    """In a domain's bank."""
    max_tip_tokens: PositiveInt = 2000
    """In a domain's bank."""
    max_edits: NonNegativeInt = 4
    """In one review."""
    success_rate_weight: UnitInterval = 0.1
    """Of each step, in the moving average of the success rate."""

    def objective(self, setup: Setup) -> Objective:
        reviewer = setup.resources.model(self.reviewer) if self.reviewer else setup.policy
        banks = TipBanks(self, reviewer)
        return replace(super().objective(setup), guides=(banks.show,), reviews=(banks.revise,))


@dataclass(frozen=True)
class TipBanks:
    """One for each domain, in the step's memory."""

    settings: Pats
    reviewer: LanguageModel

    def show(self, step: Step, requests: list[Request]) -> list[Request]:
        def shown(request: Request) -> Request:
            problem, wording = request.problem, self.settings.prompt
            tips = "\n".join(step.memory.get("tips", {}).get(problem.domain, ()))
            context = in_context(wording, "tips", tips, question=problem.question)
            return request.showing(POLICY, context) if tips else request

        return list(map(shown, requests))

    def revise(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        own, chat = self.settings, step.policy.chat
        rules = BankRules(own.max_tips, own.max_tip_tokens, own.max_edits, chat.count_tokens)
        banks, rates = (step.memory.setdefault(part, {}) for part in ("tips", "success"))
        for domain in sorted({t.request.problem.domain for t in episodes}) if own.max_edits else ():
            seen = [t for t in episodes if t.request.problem.domain == domain]
            rate, tips = rates.get(domain, 0), banks.get(domain, [])
            rate += own.success_rate_weight * (fmean(t.correct for t in seen) - rate)
            card = self._card(seen, tips, mode := rules.mode(tips, rate))
            [review] = write_lines(self.reviewer, [card], own.sampling, step.seed("review", domain))
            banks[domain], rates[domain] = rules.edited(tips, review, mode), rate
        step.log("tips", sum(map(len, banks.values())))
        return episodes

    def _card(self, seen: list[Trajectory], tips: list[str], mode: Mode) -> Context:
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
