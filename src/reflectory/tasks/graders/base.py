"""What every grader is given, and what it gives back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat
from pydantic_core import to_json

from reflectory.endpoints import Endpoint
from reflectory.errors import ReflectoryError
from reflectory.settings import Settings
from reflectory.tasks.environments.turns import episode_messages
from reflectory.tasks.grading.final_answer import shown_reply, visible_reply
from reflectory.tasks.messages import Message
from reflectory.tasks.problems import Problem

Fault = Literal["timeout", "error"]
MeasureName = Literal["accuracy", "score", "win_rate"]

# The cause of a fault by which a function says that it does not apply to a problem, as in TRL.
NO_SCORE = "it returned None"
# What a problem carries as its grader when a function in the caller's process grades it.
PYTHON_FUNCTION = '{"name":"python"}'


@dataclass(frozen=True)
class Grade:
    """What a reward says of one reply."""

    score: float
    """The reward, which may be any number."""
    fault: Fault | None = None
    """Set if the reply could not be graded. It is then left out, and does not count as wrong."""
    cause: str | None = field(default=None, compare=False)
    """What caused the fault, in words."""
    verdict: bool | None = None
    """Whether the reply is correct. By default, it is if its score is at least 1."""
    parts: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Named parts of the score, which are logged as `reward/NAME`."""
    weights: Mapping[str, float] = field(default_factory=dict, hash=False)
    """If the score is a weighted sum of some of its parts, the weight of each."""

    @property
    def correct(self) -> bool:
        return self.score >= 1 if self.verdict is None else self.verdict


def failed(fault: Fault, cause: str) -> Grade:
    """The grade of a reply that could not be graded."""
    return Grade(0.0, fault, cause)


@dataclass(frozen=True)
class Response:
    """One reply to a problem, or one whole episode."""

    problem: Problem
    text: str  # of the last turn
    truncated: bool = False  # it was cut off, or the episode ran out of turns or context
    tokens: tuple[int, ...] = ()  # all after the prompt. Text from elsewhere has none.
    dialogue: tuple[str, ...] = ()  # in an environment: each action, then its observation
    length: int | None = None  # how many tokens the model itself wrote, if that is known
    environment_reward: float | None = None
    abandoned: bool = False  # an episode whose turn was cut off, so that no environment saw its end
    trajectory: Any = None  # the engine's record, for a function in the caller's process

    @cached_property
    def visible(self) -> str:
        """The part of the last turn in which an answer counts: none that may be thinking."""
        return visible_reply(self.text)

    @property
    def shown(self) -> list[str]:
        """What a user reads of each of the model's turns."""
        return [shown_reply(turn).strip() for turn in self.dialogue[::2] or (self.text,)]

    @property
    def messages(self) -> list[Message]:
        """The model's turns and what answered them, which follow the problem's own messages."""
        return episode_messages(self.problem, self.dialogue[:-1] or (self.text,), every_word=True)


class Grader(Settings):
    """The keys that every grader has."""

    usual_measure: ClassVar[MeasureName] = "accuracy"
    # Whether its scores can be below 0, so that 0 for a reply that was cut off could be a gain.
    can_be_negative: ClassVar[bool] = False
    # Such a function cannot be stored, and may need the caller's thread, as an alarm does.
    is_callers_function: ClassVar[bool] = False

    name: str
    """Which grader this is."""
    weight: float = 1
    """Its weight, if it is one of several `rewards`. A negative weight makes it a penalty, and
    with 0 it is only measured."""
    measure: MeasureName | None = None
    """The figure that models are compared by: `accuracy`, the mean `score`, or the mean score as
    a `win_rate`. Each grader has its own default."""
    timeout_seconds: PositiveFloat = 5
    """The time limit for each reply, in a grader that does algebra, matches a pattern, runs code
    or calls a function in a file."""

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        """What each reply earns as it stands. Calling the grader adds the rule on cut-offs."""
        raise NotImplementedError

    def __call__(self, responses: Sequence[Response]) -> list[Grade]:
        """A reply that was cut off can lose reward, but can earn none.

        A penalty still holds, or a model could escape it by never finishing.
        """
        decides, can_lose = self.decides_cut_offs, self.can_be_negative or self.weight < 0
        can_earn = [not (r.abandoned if decides else r.truncated) for r in responses]
        asked = [r for r, earns in zip(responses, can_earn, strict=True) if earns or can_lose]
        given, worse = self.grade(asked) if asked else [], max if self.weight < 0 else min
        # If it cannot be graded, leaving it out would let it escape too.
        worst = worse([0.0, *(grade.score for grade in given if not grade.fault)])
        found, grades = iter(given), []
        for earns in can_earn:
            if earns:
                grades.append(next(found))
            elif can_lose:
                grade = next(found)
                score = worst if grade.fault else worse(grade.score, 0.0)
                grades.append(replace(grade, score=score, fault=None, cause=None, verdict=False))
            else:
                grades.append(Grade(0.0))
        return grades

    @property
    def decides_cut_offs(self) -> bool:
        """Whether it is told of a cut-off, or scores such a reply like any other as TRL does."""
        return False

    @property
    def headline(self) -> MeasureName:
        return self.measure or self.usual_measure

    @property
    def has_open_measure(self) -> bool:
        """Whether only its scores can show if they say right and wrong, or are a scale."""
        return False

    @property
    def title(self) -> str:
        """How a message begins that is about it."""
        return f"The grader {self.name}"

    @property
    def stored(self) -> str:
        """As a problem carries it. Easing a judge's rate limit must leave the problems alone."""
        is_callers = any(one.is_callers_function for one in self.leaves())
        return PYTHON_FUNCTION if is_callers else self.described

    @property
    def described(self) -> str:
        """The settings that can change a grade, as JSON."""
        described = to_json(_without_defaults(self), fallback=lambda function: "python")
        return described.decode().removeprefix("{}")

    @property
    def needs_answer(self) -> bool:
        return False

    @property
    def reads_rows(self) -> bool:
        return False

    @property
    def reads_whole_lists(self) -> bool:
        """Whether a list in the answer column is one reference. If none is read, it may be."""
        return not self.needs_answer

    @property
    def checks_reference(self) -> bool:
        """Whether it compares a reply with what is known to be right, and is no judge of style."""
        return self.needs_answer

    @property
    def has_verdict(self) -> bool:
        """Whether its scores say right or wrong, so that it may decide that for a sum."""
        return True

    @property
    def grades_final_answer(self) -> bool:
        """Such a grader can also grade an answer that a reply gave on the way to its last one, and
        is not needed where an environment gives the reward."""
        return False

    @property
    def batch_size(self) -> int | None:
        """Replies are graded in parts, so that a grader that hangs is found out early."""
        return 1024 if any(isinstance(block, Endpoint) for _, block in self.blocks()) else 64

    def require_usable(self) -> None:
        """Refuse a grader that cannot run on this machine, before any reply is generated."""

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that lack what it reads, before any model is loaded."""

    def unusable(self, problems: Sequence[Problem]) -> list[bool]:
        """As `check`, but a few odd rows of a large file are only marked."""

        def is_refused(some: Sequence[Problem]) -> bool:
            try:
                self.check(some)
            except ReflectoryError:
                return True
            return False

        if not is_refused(problems):
            return [False] * len(problems)
        marks = [is_refused([problem]) for problem in problems]
        if 2 * sum(marks) > len(marks):
            self.check(problems)
        return marks

    def can_use(self, answer: str) -> bool:
        """Whether any reply could match this reference."""
        return True

    def leaves(self) -> Iterator["Grader"]:
        """Itself, or the rewards that it sums."""
        yield self


def _without_defaults(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_without_defaults, value))
    if not isinstance(value, Settings):
        return value
    pace = Endpoint.DELIVERY - {"key_variable"} if isinstance(value, Endpoint) else ()
    named = {"name": value.name} if isinstance(value, Grader) and value.name != "auto" else {}
    return named | {
        key: _without_defaults(item)
        for key, item in value
        if key not in pace
        and item != type(value).model_fields[key].get_default(call_default_factory=True)
    }
