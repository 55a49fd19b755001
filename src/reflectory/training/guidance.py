"""A bank of short tips, which a reviewer changes a few edits at a time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from reflectory.tasks.grading.final_answer import visible_reply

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
