"""The record of each time that a strategy asked the model, on its way to one reply."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

VOTE = "vote"  # the role of a plain sample, by which the report knows the control
# Of a choice of how far to imagine, by a strategy that plays once with no draft.
DEPTH = "lookahead_depth"
# The role of no call, but of an episode that was put together from the actions of earlier ones.
EPISODE = "episode"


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
    aided: bool = False
    """Whether the model was shown more than the problem."""
    dialogue: tuple[str, ...] = ()
    """If it is an episode, its actions and observations in turn."""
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
    calls = json.loads(stored or "[]")
    return [ModelCall(**call | {"dialogue": tuple(call["dialogue"])}) for call in calls]


def paid_for(calls: Sequence[ModelCall]) -> list[ModelCall]:
    return [call for call in calls if call.role != EPISODE]
