"""A reply as a series of steps: where they end, and which answer the model expects after each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.generation.episodes import append_turns, with_prompt
from reflectory.engine.generation.generator import DecodingHook, Generator, Sampling
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import Tokens
from reflectory.engine.scorer import View, score
from reflectory.engine.spending import spend
from reflectory.engine.trajectory import POLICY, Author, Ending, Request, Trajectory
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import Context, with_placeholders

PASS_TOKENS = 1024


class ReasoningSteps(Settings):
    """How a reply is split into reasoning steps, and how an answer is scored after one."""

    step_ends: tuple[str, ...] = Field(default=("\n\n",), min_length=1)
    """A step ends wherever the reply has one of these texts. With an empty text among them, every
    token is a step."""
    conclusion: Annotated[str, with_placeholders("answer")] = "\n\nThe answer is {answer}."
    """The text that is appended after a step, to measure how likely the model finds `{answer}` at
    that point."""

    def steps(self, chat: Chat, reply: Tokens) -> list[slice]:
        """A stop token belongs to the step before it."""
        places = range(1, len(reply) - (reply[-1] in chat.stop_ids))
        ends = [end for end in places if just_wrote(chat, reply, self.step_ends, end)]
        return [slice(*bounds) for bounds in pairwise([0, *ends, len(reply)])]

    def answer_logprobs(
        self, model: LanguageModel, asked: Sequence[tuple[Trajectory, int, str]]
    ) -> Tensor:
        """[asked]: each answer's log-probability, after so many tokens of a reply."""
        concluded = [self._concluded(model.chat, *one) for one in asked]
        # A pass that could not hold the longest would read a reply again for each of its steps.
        budget = PASS_TOKENS + max(len(trajectory.tokens) for trajectory in concluded)
        logprobs = score(View(model), concluded, model, 1, budget).sampled
        # `score` took the replies for prompts, so it counted their FLOP and not their tokens.
        spend("scored", sum(map(len, {written.reply for written, _, _ in asked})))
        lengths = [len(trajectory.trained_positions) for trajectory in concluded]
        return torch.stack([own.sum() for own in logprobs.split(lengths)])

    def _concluded(self, chat: Chat, written: Trajectory, count: int, answer: str) -> Trajectory:
        reasoning = [token for token in written.reply[:count] if token not in chat.stop_ids]
        lead, _, ending = self.conclusion.partition("{answer}")
        # A space is part of the token that follows it.
        bare = lead.rstrip(" ")
        history = [*reasoning, *chat.closing(reasoning), *chat.encode(bare)]
        stated = chat.encode(lead[len(bare) :] + answer + ending) or chat.stop_ids[:1]
        start = Trajectory(written.request).extended(history, Author.HISTORY)
        return start.extended(stated, Author.DEMONSTRATION)


def just_wrote(chat: Chat, reply: Tokens, texts: Iterable[str], end: int | None = None) -> bool:
    """Whether the token before `end`, by default the last, completes one of these texts."""
    if not (end := len(reply) if end is None else end):
        return False
    last = chat.piece(reply[end - 1])
    for text in texts:
        earlier = "".join(map(chat.piece, reply[max(end - len(text), 0) : end - 1]))
        if text in earlier[max(len(earlier) - len(text) + 1, 0) :] + last:
            return True
    return False


def as_reply(model: LanguageModel, problem: Problem, text: str) -> Trajectory:
    """Stored text, as if this model had written it."""
    body = append_turns(Trajectory(Request(problem)), model.chat, [text], Author.DEMONSTRATION)
    return with_prompt(model, replace(body, text=text, dialogue=()))


def with_context(
    generator: Generator, so_far: Trajectory, context: Context, limit: int
) -> Trajectory:
    """An unfinished reply after this context, with room to grow to `limit` tokens."""
    return with_prompt(generator, so_far, {POLICY: context}, limit - len(so_far.reply))


@dataclass
class _Pauses(DecodingHook):
    chat: Chat
    rooms: Sequence[int]
    step_ends: Mapping[int, Sequence[str]]

    def pauses(self, index: int, reply: Tokens) -> bool:
        ends_step = just_wrote(self.chat, reply, self.step_ends.get(index, ()))
        return ends_step or len(reply) >= self.rooms[index]


def continue_generation(
    generator: Generator,
    starts: Sequence[Trajectory],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    pause_on: Mapping[int, Sequence[str]] | None = None,
) -> list[Trajectory]:
    """Continue unfinished replies, some only until they write one of some texts.

    `max_new_tokens` limits the whole reply. Each gets the text of all of it, and no grade.
    """
    rooms = [sampling.max_new_tokens - len(start.reply) for start in starts]
    chat, prompts = generator.chat, [start.model_input for start in starts]
    pauses = _Pauses(chat, rooms, pause_on or {})
    completions = generator.generate(prompts, sampling, seed, label=label, hook=pauses)
    longer = []
    for start, room, made in zip(starts, rooms, completions, strict=True):
        whole = start.extended(made.tokens, Author.POLICY, made.logprobs)
        is_full = made.ending is Ending.PAUSED and len(made.tokens) >= room
        ending = Ending.TRUNCATED if is_full else made.ending
        longer.append(replace(whole, ending=ending, text=chat.text_of_reply(whole.reply)))
    return longer
