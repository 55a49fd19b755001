"""One of a strategy's calls, and how a local or a hosted model is given it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reflectory.endpoints import Endpoint
from reflectory.engine.generation.episodes import (
    append_turns,
    encode_prompts,
    propose,
    run_episodes,
)
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import POLICY, Author, Ending, Request, Trajectory
from reflectory.mining.hosted import tokens_in
from reflectory.mining.writers import play_hosted
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.environments.turns import episode_messages
from reflectory.tasks.messages import Message
from reflectory.tasks.problems import Problem, user_message
from reflectory.tasks.prompts import Context, fill, without_middle

BARE = "{question}"
SHRINKING = 0.8  # of the longest texts, each time that a prompt does not fit


@dataclass(frozen=True)
class Ask:
    """A reply or a whole episode is asked for or, with a `dialogue`, only the next action."""

    problem: Problem
    wording: str = BARE
    texts: Mapping[str, str] = field(default_factory=dict)
    dialogue: tuple[str, ...] | None = None
    writer: "Writer | None" = None  # another model than the strategy's own

    def shown(self, most_characters: int = sys.maxsize) -> Problem:
        """The problem in this wording. A longer text loses its middle."""
        problem = self.problem
        if self.wording == BARE:
            return problem
        texts = {name: without_middle(text, most_characters) for name, text in self.texts.items()}
        message = fill(self.wording, question=problem.question, **texts)
        if problem.later:  # or the model would answer the tool's result, and not this
            return _with_messages(problem, [*problem.messages, user_message(message)])
        return replace(problem, question=message)

    def has_turns_left(self, used_tokens: int, sampling: Sampling) -> bool:
        """By the rule of a plain episode."""
        if not self.dialogue:
            return True
        limit = environment_of(self.problem.environment).token_limit(sampling.max_new_tokens)
        return used_tokens + sampling.max_new_tokens <= limit


# Gives an ungraded trajectory for each. It also takes a seed, and a label for its progress. Either
# all of the asks have a dialogue or none has.
Writer = Callable[[Sequence[Ask], Sampling, int, str | None], list[Trajectory]]


@dataclass(frozen=True, eq=False)
class LocalWriter:
    generator: Generator

    def __call__(
        self, asks: Sequence[Ask], sampling: Sampling, seed: int, label: str | None
    ) -> list[Trajectory]:
        generator = self.generator
        starts = [_start_that_fits(ask, generator, sampling) for ask in asks]
        fitting, made = [start for start in starts if start], list[Trajectory]()
        if fitting and asks[0].dialogue is None:
            made = run_episodes(generator, fitting, sampling, seed, label)
        elif fitting:
            made = propose(generator, fitting, sampling, seed)
        return _with_gaps(asks, starts, made)


def _start_that_fits(ask: Ask, generator: Generator, sampling: Sampling) -> Trajectory | None:
    if ask.wording == BARE and not ask.dialogue:
        return encode_prompts(generator, [Request(ask.problem)], sampling.max_new_tokens)[0]
    most = max(map(len, ask.texts.values()), default=0)
    while True:
        [start] = encode_prompts(generator, [Request(ask.shown(most))], reserved=-sys.maxsize)
        start = append_turns(start, generator.chat, ask.dialogue or (), Author.HISTORY)
        if not ask.has_turns_left(len(start.reply), sampling):
            return None
        if len(start.tokens) + sampling.max_new_tokens <= generator.max_length:
            if ask.problem.later and not ask.problem.environment:
                return start  # whose conversation has one more turn
            # The environment is given the problem as it is. A view that scores the reply is not.
            shown = Context(start.request.problem.question, "", "")
            return replace(start, request=Request(ask.problem).showing(POLICY, shown))
        if (most := int(SHRINKING * most)) < 2:
            return None


def hosted_writer(endpoint: Endpoint, resources: Resources) -> Writer:
    def write(
        asks: Sequence[Ask], sampling: Sampling, seed: int, label: str | None
    ) -> list[Trajectory]:
        shown = [_as_conversation(ask, sampling) for ask in asks]
        asked = [(ask, one) for ask, one in zip(asks, shown, strict=True) if one]
        # An environment is given the problem as it is.
        played = [ask.problem if one.environment else one for ask, one in asked]
        made = play_hosted(
            endpoint, resources, played, sampling, seed, label, [one for _, one in asked]
        )
        return _with_gaps(asks, shown, made)

    return write


def writer_of(model: str | Endpoint, resources: Resources) -> Writer:
    if isinstance(model, str):
        return LocalWriter(resources.generator(model))
    return hosted_writer(model, resources)


def _as_conversation(ask: Ask, sampling: Sampling) -> Problem | None:
    problem = ask.shown()
    if ask.dialogue is None:
        return problem
    if not ask.has_turns_left(sum(map(tokens_in, ask.dialogue)), sampling):
        return None
    # An empty last observation would otherwise be taken for the end.
    *turns, _ = episode_messages(problem, [*ask.dialogue, ""])
    return _with_messages(replace(problem, environment=""), [*problem.messages, *turns])


def _with_messages(problem: Problem, messages: Sequence[Message]) -> Problem:
    asked = Problem.from_messages(messages)
    return replace(problem, earlier=asked.earlier, question=asked.question, later=asked.later)


def _with_gaps(
    asks: Sequence[Ask], were_made: Sequence[object], made: Sequence[Trajectory]
) -> list[Trajectory]:
    """A call that had no room is one that the strategy must do without."""
    written = iter(made)
    return [
        next(written) if was_made else Trajectory(Request(ask.problem), ending=Ending.CONTEXT_FULL)
        for ask, was_made in zip(asks, were_made, strict=True)
    ]
