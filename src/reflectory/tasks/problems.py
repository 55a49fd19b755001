"""A problem, and a model's graded attempt at one."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self, TypeVar

from reflectory.errors import ReflectoryError, suggest
from reflectory.images.references import images_in
from reflectory.tasks.messages import Message, checked, stored_tools, text_of
from reflectory.tasks.model_calls import ModelCall, read_model_calls, stored_calls
from reflectory.tasks.prompts import Context

# Signs, decimal points and factorials tell problems apart; spacing and other punctuation do not.
_BETWEEN_DIGITS = re.compile(r"(\d)(?:\s+|,\s+|\s*[;:]\s*)(?=\d)")
_MERE_PUNCTUATION = re.compile(r"\.(?!\d)|!(?<=[a-z]{2}!)|'(?=[a-z])|’(?=[a-z])")

# How an episode can end short of its goal, besides being cut off.
UNFINISHED = ("out_of_turns", "context_full", "environment_failed")


def question_id(question: str, seed: int | None = None) -> str:
    """Equal for questions that differ only in case, spacing or punctuation.

    Worlds with different seeds differ, even if they open with the same words.
    """
    question += "" if seed is None else f" #{seed}"
    text = unicodedata.normalize("NFC", question).casefold()
    text = _BETWEEN_DIGITS.sub(lambda found: f"{found[1]}|", text)  # "1, 2" is not "12"
    text = "".join(_MERE_PUNCTUATION.sub("", text).split())
    for mark in ',;:?"“”':
        text = text.replace(mark, "")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Problem:
    """A conversation that awaits a reply, and what it takes to grade that reply.

    What has a structure of its own is held as JSON, so that a problem can be hashed and stored.
    """

    question: str
    """The last user turn."""
    answer: str | None = None
    """The reference. With None no reply is graded, and "" is for a grader that needs none."""
    solution: str | None = None
    """A worked solution, which supervised methods imitate."""
    domain: str = ""
    """A tag, by which some methods choose problems or teachers."""
    aliases: tuple[str, ...] = ()
    """Other answers that count as right."""
    grader: str = ""
    """The grader's settings as JSON, unless they are the defaults."""
    row: str | None = None
    """The row that it was read from, as JSON, for a reward that reads it."""
    source: str = ""
    """The name of its source."""
    weight: float | None = None
    """Its whole source's share of the training prompts."""
    environment: str = ""
    """The environment's settings as JSON, if the problem takes several turns."""
    tools: str = ""
    """The schemas of the tools that it offers, or that its environment does, as JSON."""
    seed: int | None = None
    """The seed from which the environment made the problem."""
    dialogue: tuple[str, ...] = ()
    """The solution of an episode, as actions and observations in turn."""
    earlier: str = ""
    """The messages before the question as JSON, if there are any."""
    later: str = ""
    """The tool calls and results after the question as JSON, if it ends on a result."""
    feedback: str = ""
    """Its pairs as JSON, each a good and a bad reply. A thumb has null in place of one."""
    is_ranked: bool = False
    """Whether a test asks how the model ranks those replies, and has it write none."""

    @classmethod
    def from_messages(cls, messages: Sequence[Message], **fields: Any) -> Self:
        """From messages that end on a user's turn or a tool's result. `tools` may be a list."""
        if not isinstance(tools := fields.pop("tools", None) or "", str):
            tools = stored_tools(tools)
        return cls(**_around_question(checked(messages)), tools=tools, **fields)

    @property
    def messages(self) -> list[Message]:
        return self.messages_ending_in(self.question)

    def messages_ending_in(self, last_turn: str | Context) -> list[Message]:
        """The conversation, with another last user turn in place of the question."""
        earlier, later = (json.loads(stored or "[]") for stored in (self.earlier, self.later))
        return [*earlier, user_message(last_turn), *later]

    @property
    def images(self) -> list[str]:
        """The references of the images in its messages, in order."""
        return images_in(self.earlier + self.question + self.later)

    @property
    def rated_replies(self) -> list[tuple[str | None, str | None]]:
        return [(good, bad) for good, bad in json.loads(self.feedback or "[]")]

    @property
    def is_conversation(self) -> bool:
        """Whether it has other messages than the question, or tools of its own."""
        return bool(self.earlier or self.later or (self.tools and not self.environment))

    @cached_property
    def id(self) -> str:
        own = question_id(self.question, self.seed)
        if not self.is_conversation:
            return own
        # The ids of calls are arbitrary, and weights do not change what is asked.
        said = [(message["role"], question_id(text_of(message))) for message in self.messages]
        tools = [] if self.environment else json.loads(self.tools or "[]")
        whole = json.dumps([own, said, tools], sort_keys=True)
        return hashlib.sha256(whole.encode()).hexdigest()[:16]

    def earlier_replies(self) -> Iterator[Self]:
        """A problem for each reply within it: the conversation so far, with that as its solution.

        A reply with a `weight` of 0 has no solution. A greeting before any user's turn is left out.
        """
        messages, is_asked = self.messages, False
        for place, message in enumerate(messages):
            is_asked |= message["role"] == "user"
            if is_asked and message["role"] == "assistant":
                solution = None if message.get("weight") == 0 else text_of(message)
                asked = _around_question(messages[:place], is_checked=True)
                yield replace(self, **asked, answer=None, solution=solution, dialogue=())

    @property
    def solution_turns(self) -> tuple[str, ...]:
        """Replies and observations in turn, up to the last reply."""
        return self.dialogue[:-1] or ((self.solution,) if self.solution else ())


P = TypeVar("P", bound=Problem)


def user_message(content: str | Context) -> Message:
    return {"role": "user", "content": content}


def _around_question(messages: Sequence[Message], is_checked: bool = False) -> dict[str, Any]:
    """A problem's `earlier`, `question` and `later`."""
    asking = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not asking or (messages[-1]["role"] == "assistant" and not is_checked):
        raise ReflectoryError(
            "A conversation must end on a user's message, or on a tool's result after one, for "
            "the model to answer."
        )
    parts = {"earlier": messages[: asking[-1]], "later": messages[asking[-1] + 1 :]}
    stored = {k: json.dumps(part, ensure_ascii=False) if part else "" for k, part in parts.items()}
    return {"question": messages[asking[-1]]["content"], **stored}


def evenly_if_mixed(problems: list[P]) -> list[P]:
    """Among imported rows, a few that match a weighted source must not get its whole share."""
    if all(problem.weight for problem in problems):
        return problems
    return [replace(problem, weight=None) if problem.weight else problem for problem in problems]


def of_domains(problems: Sequence[Problem], domains: Sequence[str]) -> list[Problem]:
    """All of them, if no domain is named."""
    known = {problem.domain for problem in problems}
    for domain in sorted(set(domains) - known):
        raise ReflectoryError(f"No problem has the domain '{domain}'. {suggest(domain, known)}")
    return [problem for problem in problems if not domains or problem.domain in domains]


@dataclass(frozen=True)
class Attempt:
    """One reply to a problem, with its grade."""

    problem_id: str
    """The `id` of the problem."""
    question: str
    """The problem's question."""
    answer: str | None
    """The problem's reference."""
    response: str
    """The reply's text, or the transcript of an episode."""
    correct: bool | None
    """Whether the reply is correct. It is None if the problem has no answer."""
    truncated: bool
    """Whether the reply was cut off."""
    tokens: int
    """How many tokens the model wrote."""
    score: float | None = None
    """The reward, which may be partial credit."""
    grading_fault: str | None = None
    """Set to "timeout" or "error" if grading failed. The reply may still be right."""
    dialogue: tuple[str, ...] = ()
    """An episode's actions and observations in turn."""
    ending: str | None = None
    """How an episode ended."""
    invalid_actions: int = 0
    """How many of an episode's actions were invalid."""
    candidates: tuple[str, ...] = ()
    """In a workspace's test: each answer on the way, as "right", "wrong" or the "same" again."""
    reflection_tokens: int = 0
    """How many tokens of reasoning came after the first of those answers."""
    measure: str = "accuracy"
    """What the problem's source is judged by, such as "accuracy", "score" or "win_rate"."""
    parts: dict[str, float] = field(default_factory=dict, hash=False)
    """The score of each named reward, before any weight."""
    model_calls: str = field(default="", repr=False)
    """If a strategy made the reply, its calls as JSON. `calls` reads them."""
    environment_reward: float | None = None
    """The last reward that an episode's environment gave, before any grader had a say."""

    @cached_property
    def calls(self) -> list[ModelCall]:
        """Each call of the strategy that made the reply, if one did."""
        return read_model_calls(self.model_calls)

    @property
    def draft(self) -> Self:
        """The strategy's first reply. Without a strategy, it is this one."""
        kept = (count for count, call in enumerate(self.calls, 1) if call.leader is not None)
        return self.after_calls(count) if (count := next(kept, 0)) else self

    def after_calls(self, count: int) -> Self:
        """The reply that its strategy had come to after so many calls."""
        made = self.calls[:count]
        call = made[[own.leader for own in made if own.leader is not None][-1]]
        written: dict[str, Any] = {"response": call.text, "model_calls": stored_calls(made)}
        shared = ("correct", "truncated", "tokens", "score", "grading_fault", "dialogue")
        return replace(self, parts={}, **written, **{key: getattr(call, key) for key in shared})

    @property
    def has_verdict(self) -> bool:
        return self.correct is not None and not self.grading_fault


def summarise(attempts: Sequence[Attempt]) -> dict[str, float]:
    """`accuracy` and `score` leave out the attempts that could not be graded."""
    judged = [attempt for attempt in attempts if attempt.has_verdict]
    columns: dict[str, Sequence[float]] = {
        "accuracy": [bool(attempt.correct) for attempt in judged],
        "score": [attempt.score for attempt in judged if attempt.score is not None],
        "grading_faults": [attempt.grading_fault is not None for attempt in attempts],
        "truncated": [attempt.truncated for attempt in attempts],
        "length": [attempt.tokens for attempt in attempts],
    }
    if episodes := [attempt for attempt in attempts if attempt.dialogue]:
        columns["turns"] = [len(episode.dialogue) // 2 for episode in episodes]
        columns["invalid_actions"] = [episode.invalid_actions for episode in episodes]
        for ending in UNFINISHED:
            columns[ending] = [episode.ending == ending for episode in episodes]
    return {name: fmean(values) for name, values in columns.items() if values}


def by_problem(attempts: Iterable[Attempt]) -> dict[str, list[Attempt]]:
    """By problem id, in order of first appearance."""
    grouped: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        grouped.setdefault(attempt.problem_id, []).append(attempt)
    return grouped
