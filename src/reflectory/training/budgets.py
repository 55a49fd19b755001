"""How many steps a `flop_budget` comes to.

That is not known until the budget is spent, so a phase's length is forecast anew after each step,
from the mean cost of its steps so far. Methods see the forecast as `training.steps`. That makes
`step.number / training.steps` the share of the budget that is spent, and so every schedule follows
the budget without knowing of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from reflectory.errors import ReflectoryError

FIRST_FORECAST = 2  # any length would do that does not make the first step the last
MOST_FREE_STEPS = 100


@dataclass(frozen=True)
class BudgetShare:
    """One phase's part of a budget that covers all the phases of its method."""

    whole: float
    earlier_phases: int  # of the method
    of_the_rest: float  # the fraction that it may spend of what those have left
    is_first: bool  # of the phases that have a share. Any before it have a length of their own.

    def after(self, costs: Sequence[float], method: str) -> float:
        """Its FLOP, given those of each of the run's earlier phases."""
        spent = sum(costs[len(costs) - self.earlier_phases :])
        if self.is_first and spent >= self.whole:
            raise ReflectoryError(
                f"{method} spent {spent:.3g} FLOP before its main phase, which leaves that nothing "
                f"of the `flop_budget` of {self.whole:.3g}. Raise the budget, or shorten the "
                "earlier phase."
            )
        return (self.whole - spent) * self.of_the_rest


def steps_within(budget: float, most_steps: int | None, costs: Sequence[float]) -> int:
    """The steps that it took to spend the budget, or else a forecast. `costs` are those so far."""
    spent = 0.0
    for done, spent in enumerate(accumulate(costs), 1):
        if spent >= budget or done == most_steps:
            return done
    if not most_steps and len(costs) >= MOST_FREE_STEPS and not any(costs[-MOST_FREE_STEPS:]):
        raise ReflectoryError(
            f"The last {MOST_FREE_STEPS} steps ran no model, so the `flop_budget` may never be "
            "spent. Give `steps` as well."
        )
    forecast = math.ceil(len(costs) * budget / spent) if spent else most_steps or FIRST_FORECAST
    forecast = max(forecast, len(costs) + 1)
    return min(forecast, most_steps or forecast)
