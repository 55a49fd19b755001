"""A reply as a row of steps: where they end, and which answer the model expects after each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from reflectory.engine.attention.prefix_tree import Tokens
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.generation.episodes import append_turns, with_prompt
from reflectory.engine.generation.generator import DecodingHook, Sampling
from reflectory.engine.generation.sampler import sample
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.scorer import Scores, View
from reflectory.engine.trajectory import POLICY, Author, Ending, Request, Trajectory
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import Context, with_placeholders

PASS_TOKENS = 1024


class Thoughts(Settings):
    """How a reply is split into steps, and ended after one of them."""

    step_ends: tuple[str, ...] = Field(default=("\n\n",), min_length=1)
    """Texts that end a step. An empty one makes each token a step."""
    conclusion: Annotated[str, with_placeholders("answer")] = "\n\nThe answer is {answer}."
    """Put after some steps, to see how likely `{answer}` is by then."""

    def steps(self, chat: Chat, reply: Tokens) -> list[slice]:
        """A stop token belongs to the step before it."""
        places = range(1, len(reply) - (reply[-1] in chat.stop_ids))
        ends = [end for end in places if just_wrote(chat, reply, self.step_ends, end)]
        return [slice(*bounds) for bounds in pairwise([0, *ends, len(reply)])]

    def answer_logprobs(
        self, model: LanguageModel, asked: Sequence[tuple[Trajectory, int, str]]
    ) -> Tensor:
        """Of each answer, after so many tokens of a reply to the bare question."""
        concluded = [self._concluded(model.chat, *one) for one in asked]
        # A pass that could not hold the longest would read a reply again for each of its steps.
        budget = PASS_TOKENS + max(len(trajectory.tokens) for trajectory in concluded)
        logprobs = Scores(View(model), concluded, model, 1, budget).sampled
        TOKENS_SPENT["scored"] += sum(map(len, {written.reply for written, _, _ in asked}))
        lengths = [len(trajectory.trained_positions) for trajectory in concluded]
        return torch.stack([own.sum() for own in logprobs.split(lengths)])

    def _concluded(self, chat: Chat, written: Trajectory, count: int, answer: str) -> Trajectory:
        said = [token for token in written.reply[:count] if token not in chat.stop_ids]
        lead, _, ending = self.conclusion.partition("{answer}")
        # A space is part of the token that follows it.
        bare = lead.rstrip(" ")
        history = [*said, *chat.closing(said), *chat.encode(bare)]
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


def shown(model: LanguageModel, so_far: Trajectory, context: Context, limit: int) -> Trajectory:
    """An unfinished reply after this prompt, with room to grow to `limit` tokens."""
    return with_prompt(model, so_far, {POLICY: context}, limit - len(so_far.reply))


@dataclass
class _Pauses(DecodingHook):
    chat: Chat
    rooms: Sequence[int]
    step_ends: Mapping[int, Sequence[str]]

    def pauses(self, index: int, reply: Tokens) -> bool:
        ends_step = just_wrote(self.chat, reply, self.step_ends.get(index, ()))
        return ends_step or len(reply) >= self.rooms[index]


def continue_generation(
    model: LanguageModel,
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
    pauses, prompts = _Pauses(model.chat, rooms, pause_on or {}), [start.tokens for start in starts]
    completions, longer = sample(model, prompts, sampling, seed, label, hook=pauses), []
    for start, room, made in zip(starts, rooms, completions, strict=True):
        whole = start.extended(made.tokens, Author.POLICY, made.logprobs)
        is_full = made.ending is Ending.PAUSED and len(made.tokens) >= room
        ending = Ending.TRUNCATED if is_full else made.ending
        longer.append(replace(whole, ending=ending, text=model.chat.text_of_reply(whole.reply)))
    return longer
