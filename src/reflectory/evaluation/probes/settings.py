"""The `probe` block of a recipe."""

from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from reflectory.settings import Settings


class Probe(Settings):
    """How each arm's gain is forecast before it is trained."""

    budget: float = Field(default=0.2, gt=0, le=1)
    """What a probe may spend, as a share of the FLOP of one run of its arm."""
    pilot_steps: NonNegativeInt = 25
    """The most steps that the pilot takes in each phase of the arm. With 0, there is no pilot."""
    smallest_gain: float = Field(default=0.02, gt=0, lt=1)
    """The forecast that an arm must exceed to be called promising. 0.02 is two points of accuracy,
    or a fiftieth of the range of a score."""
    total_rollouts: int | None = Field(default=None, ge=2)
    """The number of replies on which the arm's rewards and teachers are examined, on top of the
    `budget`. By default, the probe takes as many as it needs and can afford."""
    problems: int | None = Field(default=None, ge=2)
    """The number of training problems that the starting model tries both with and without a
    method's private context, such as a hint, on top of the `budget`. By default, the probe takes
    as many as it needs and can afford."""
    samples: PositiveInt = 1
    """The number of attempts at each of those problems, with and without the context."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in one of those attempts. By default, the probe raises its own cap until few
    of them are cut off."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature of those attempts. At 0, the likeliest token is always chosen."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Those attempts are sampled only from the likeliest tokens that together have this much
    probability."""
    batch_rows: PositiveInt = 64
    """The most attempts, or replies to validation problems, that are generated at the same time.
    Lower it to save memory."""
    seed: int = 0
    """The random seed for the probe's choice of problems, its sampling and its pilot."""


def not_probed(advice: str) -> dict[str, Any]:
    """The file of an arm on which nothing was measured."""
    nothing: dict[str, Any] = {"findings": [], "cost": {}, "share": None, "pilot": None}
    return {"verdict": "not_probed", "advice": advice, **nothing}
