"""The record of each time that a strategy asked the model, on its way to one reply."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

VOTE = "vote"  # the role of a plain sample, by which the report knows the control


@dataclass(frozen=True)
class ModelCall:
    """One of a strategy's calls to the model."""

    role: str
    """What the call was for, such as "draft" or "critique"."""
    text: str
    """What the model wrote."""
    truncated: bool
    """Whether that was cut off."""
    tokens: int
    """How many tokens the model wrote."""
    unusable: bool = False
    """Whether the strategy had to do without it, as with a verdict that cannot be read."""
    leader: int | None = None
    """The place of the call whose text would have been the reply, had the strategy ended here."""
    correct: bool | None = None
    """Whether the text is correct. Only leaders are graded, and only after the strategy ends."""
    score: float | None = None
    """Its reward, if it was graded."""
    grading_fault: str | None = None
    """Set to "timeout" or "error" if grading it failed."""


def stored_calls(calls: Sequence[ModelCall]) -> str:
    return json.dumps([*map(asdict, calls)], ensure_ascii=False)


def read_model_calls(stored: str) -> list[ModelCall]:
    return [ModelCall(**call) for call in json.loads(stored or "[]")]
