"""What a probe may spend, as a share of its arm's cost, and what it has spent."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from reflectory.engine.spending import FLOPS, SPENT
from reflectory.evaluation.probes.findings import MIN_PROBLEMS
from reflectory.evaluation.probes.rounds import Allowance

# How much of the budget to plan on, since the arm's cost is only an estimate. RL grows cheaper
# than its first steps, because more and more of its groups are tied and need no update.
PLANNED, PLANNED_FOR_RL = 0.9, 0.6
WITHOUT_PILOT = 64  # the most problems for a check, while the arm's cost is not known


@dataclass
class Budget:
    share: float
    arms_prompts: float  # infinite if only a budget ends the arm
    arms_flops: float | None = None  # once a pilot has shown them
    is_rl: bool = False
    _began: int = field(default_factory=lambda: SPENT[FLOPS])
    _of_checks: int = 0
    _on_top: int = 0  # of that, for the checks whose size the user has set

    @property
    def spent(self) -> int:
        return SPENT[FLOPS] - self._began

    @property
    def left(self) -> float:
        if self.arms_flops is None:
            return math.inf
        planned = PLANNED_FOR_RL if self.is_rl else PLANNED
        return planned * self.share * self.arms_flops - (self.spent - self._on_top)

    @contextmanager
    def checking(self, part: float = 1, given_size: int | None = None) -> Iterator[Allowance]:
        """Around work that is not the pilot's. It gets this part of what is left, or this size."""
        before = self.spent
        if given_size:
            yield Allowance(fewest=given_size, most=given_size)
            self._on_top += self.spent - before
        elif self.arms_flops is None:
            # A problem costs a check about as much as a prompt costs the arm.
            most = int(min(self.share * self.arms_prompts, WITHOUT_PILOT))
            yield Allowance(fewest=MIN_PROBLEMS, most=max(most, MIN_PROBLEMS))
        else:
            yield Allowance(part * self.left, MIN_PROBLEMS)
        self._of_checks += self.spent - before

    def account(self, **of_pilot: float | None) -> dict[str, Any]:
        """The fields `share` and `pilot` of a probe's file."""
        if not (whole := self.arms_flops):
            return {"share": None, "pilot": None}
        own = self.spent - self._of_checks
        pilot = {**of_pilot, "flops": own, "arm_flops": round(whole), "share": own / whole}
        return {"share": self.spent / whole, "pilot": pilot}
