"""The one record of what a model was asked and what it wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from functools import cached_property
from math import nan
from typing import Self

from reflectory.engine.model_input import ModelInput
from reflectory.tasks.graders.base import Fault
from reflectory.tasks.messages import Message
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import Context

# The readers of private context that several methods share. A method may name more.
POLICY = "policy"
"""The reader of context that the policy is shown while it generates."""
TEACHER = "teacher"
"""The reader of context that only a teacher is shown."""
HINDSIGHT = "hindsight"


class Author(IntEnum):
    PROMPT = 0
    ENVIRONMENT = 1
    POLICY = 2
    DEMONSTRATION = 3
    HISTORY = 4  # earlier turns that are only read


class Ending(Enum):
    STOPPED = "stopped"
    TRUNCATED = "truncated"
    PAUSED = "paused"  # a method wanted no more of it, so it has no grade
    OUT_OF_TURNS = "out_of_turns"
    CONTEXT_FULL = "context_full"
    ENVIRONMENT_FAILED = "environment_failed"


@dataclass(frozen=True)
class Request:
    """One attempt to make. Requests with the same `group` are compared with each other."""

    problem: Problem
    group: int = 0
    # What each reader is shown in place of the last user turn. The other turns stay as they are.
    contexts: Mapping[str, Context] = field(default_factory=dict)

    def message_for(self, reader: str | None) -> str | Context:
        return self.contexts.get(reader or "", self.problem.question)

    def messages_for(self, reader: str | None) -> list[Message]:
        return self.problem.messages_ending_in(self.message_for(reader))

    def showing(self, reader: str, context: Context) -> Self:
        return replace(self, contexts={**self.contexts, reader: context})


@dataclass(frozen=True)
class Trajectory:
    """A prompt and all that followed it, as token ids. A single answer is one turn."""

    request: Request
    tokens: tuple[int, ...] = ()
    authors: tuple[Author, ...] = ()
    turns: tuple[int, ...] = ()
    sampler_logprobs: tuple[float, ...] = ()  # the policy's when it sampled, or NaN if it did not
    ending: Ending = Ending.STOPPED
    text: str = ""  # for graders and people; never encoded again
    reward: float | None = None
    grading_fault: Fault | None = None
    dialogue: tuple[str, ...] = ()  # in an environment: each action, then its observation
    environment_reward: float | None = None  # its own last one, before any grader had a say
    invalid_turns: tuple[int, ...] = ()
    notes: Mapping[str, float] = field(default_factory=dict)  # from a review, for a term
    reward_parts: Mapping[str, float] = field(default_factory=dict)  # by name, if it has several
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # of the parts that it sums
    shaped_reward: float | None = None  # learnt from instead of `reward`, if it is set
    # For credit by stage: how many trained tokens each stage has, and its reward.
    stages: tuple[tuple[int, float], ...] = ()
    verdict: bool | None = None  # on whether it is correct, where the reward gave one
    sampler_gaps: tuple[float, ...] = ()  # the trainer's log-probabilities less the sampler's own
    policy_version: int | None = None  # how many of the phase's steps its policy had taken
    hosted_tokens: int = 0  # how many a hosted model says that it wrote. Their ids are not known.

    def extended(
        self,
        tokens: Sequence[int],
        author: Author,
        logprobs: Sequence[float] | None = None,
        turn: int = 0,
        gaps: Sequence[float] = (),
    ) -> Self:
        return replace(
            self,
            tokens=(*self.tokens, *tokens),
            authors=self.authors + (author,) * len(tokens),
            turns=self.turns + (turn,) * len(tokens),
            sampler_logprobs=(*self.sampler_logprobs, *(logprobs or [nan] * len(tokens))),
            sampler_gaps=(*self.gaps, *gaps),
        )

    def history(self, turns: int) -> Self:
        """Its first turns with their observations, to be read but not trained on."""
        pairs = zip(self.authors, self.turns, strict=True)
        end = sum(author is Author.PROMPT or turn < turns for author, turn in pairs)
        read = (Author.PROMPT, Author.ENVIRONMENT)
        return type(self)(
            self.request,
            self.tokens[:end],
            tuple(author if author in read else Author.HISTORY for author in self.authors[:end]),
            self.turns[:end],
            self.sampler_logprobs[:end],
            dialogue=self.dialogue[: 2 * turns],
            sampler_gaps=self.gaps[:end],
        )

    def only_turn(self, turn: int) -> Self:
        """As far as this turn's action, which is all that is trained on."""
        own = [p for p in self.trained_positions if self.turns[p] == turn]
        action = slice(own[0], own[-1] + 1)
        written = self.tokens[action], self.authors[own[0]], self.sampler_logprobs[action]
        return self.history(turn).extended(*written, turn, self.gaps[action])

    def paused_after(self, count: int) -> Self:
        """A single answer's first tokens. No stop token is added."""
        if (
            len(self.tokens) <= (end := self.prompt_length + count)
            and self.ending is Ending.STOPPED
        ):
            return replace(self, reward=None, reward_parts={}, reward_weights={}, verdict=None)
        arrays = self.tokens[:end], self.authors[:end], self.turns[:end]
        return type(self)(
            self.request,
            *arrays,
            self.sampler_logprobs[:end],
            Ending.PAUSED,
            notes=self.notes,
            sampler_gaps=self.gaps[:end],
            policy_version=self.policy_version,
        )

    @property
    def gaps(self) -> tuple[float, ...]:
        """`sampler_gaps` for every token. It is 0 where the trainer has recomputed nothing."""
        return (*self.sampler_gaps, *[0.0] * len(self.tokens))[: len(self.tokens)]

    @property
    def model_input(self) -> ModelInput:
        return ModelInput(self.tokens)

    @property
    def correct(self) -> bool:
        return self.reward == 1 if self.verdict is None else self.verdict

    @property
    def reply(self) -> tuple[int, ...]:
        return self.tokens[self.prompt_length :]

    @cached_property
    def trained_turns(self) -> list[int]:
        return list(dict.fromkeys(self.turns[position] for position in self.trained_positions))

    @cached_property
    def prompt_length(self) -> int:
        return self.authors.count(Author.PROMPT)

    @cached_property
    def trained_positions(self) -> list[int]:
        """Where a loss may apply. Known from who wrote each token, never from its id."""
        untrained = (Author.PROMPT, Author.ENVIRONMENT, Author.HISTORY)
        return [position for position, author in enumerate(self.authors) if author not in untrained]
