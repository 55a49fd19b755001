"""Sampling replies in this process. Nothing is inherited from a model's own generation config."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from math import isnan, nan

import numpy as np
import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.cpu.decoding import cpu_decoding
from reflectory.engine.cpu.training import ActivationCache
from reflectory.engine.generation.cuda_graphs import cuda_decoding
from reflectory.engine.generation.decoders import (
    Decoder,
    PlainDecoder,
    SharedPrefixDecoder,
    SlotCache,
    cast_linear,
    remove_by_swap,
)
from reflectory.engine.generation.generator import Completion, DecodingHook, Sampling, TurnHandler
from reflectory.engine.model import TOKENS_SPENT, LanguageModel, plain_linears, replacing_forwards
from reflectory.engine.model_input import ModelInput, Tokens
from reflectory.engine.trajectory import Ending
from reflectory.errors import ReflectoryError
from reflectory.progress import progress
from reflectory.seeding import random_stream

BLOCK = 128  # tokens of the vocabulary; see `choose_tokens`


@dataclass
class _Row:
    """A completion that is being decoded."""

    index: int  # of its prompt
    completion: Completion
    stream: np.random.Generator
    in_turn: int = 0  # tokens written since the prompt or the last observation
    unread: Tokens = ()  # those that the cache lacks, besides the last

    def begin_next_turn(self, turn_handler: TurnHandler) -> bool:
        """Append the observation that answers this turn. False if the episode is over."""
        own = self.completion
        if observation := turn_handler.observe(self.index, own.tokens[-self.in_turn :]):
            self.unread, self.in_turn = [own.tokens[-1], *observation[:-1]], 0
            own.tokens += observation
            own.logprobs += [nan] * len(observation)
        return bool(observation)


@dataclass
class LocalGenerator:
    """Generates with the model's own network, so its weights are never stale."""

    model: LanguageModel
    activation_cache: ActivationCache | None = None  # on a CPU, for the update to reuse

    @property
    def chat(self) -> Chat:
        return self.model.chat

    @property
    def max_length(self) -> int:
        return self.model.max_length

    def sync_weights(self, policy: LanguageModel) -> None:
        self.model = policy

    def generate(
        self,
        prompts: Sequence[ModelInput],
        sampling: Sampling,
        seed: int,
        *,
        label: str | None = None,
        turn_handler: TurnHandler | None = None,
        hook: DecodingHook | None = None,
    ) -> list[Completion]:
        """The processes of a run divide the prompts, and each gets all the completions.

        Each row has a random stream of its own, so its draws depend neither on the other rows
        nor on the number of processes.
        """
        own = {index: prompts[index] for index in distributed.rank_range(len(prompts))}
        hook = hook or DecodingHook()
        made = self._complete(own, sampling, seed, label, turn_handler, hook) if own else []
        completions = list(chain(*distributed.all_gather_object(made)))
        TOKENS_SPENT["sampled"] += sum(not isnan(p) for one in completions for p in one.logprobs)
        return completions

    def _complete(
        self,
        prompts: dict[int, ModelInput],
        sampling: Sampling,
        seed: int,
        label: str | None,
        turn_handler: TurnHandler | None,
        hook: DecodingHook,
    ) -> list[Completion]:
        """Continuous batching: a row that has finished makes room for a waiting prompt."""
        completions = {index: Completion() for index in prompts}
        waiting, live = deque(prompts), list[_Row]()
        slots, limit = min(sampling.batch_rows, len(prompts)), sampling.max_new_tokens
        room = max(turn_handler.room, limit) if turn_handler else None
        # Replies end in bursts, so counting only finished ones would misjudge the time left.
        per_token = 0 if turn_handler else 1 / limit
        inputs = list(prompts.values())
        with (
            decoding(self.model, inputs, slots, limit, self.activation_cache, room) as decoder,
            progress(label, len(prompts)) as advance,
        ):
            while live or waiting:
                if unread := {slot: row.unread for slot, row in enumerate(live) if not row.in_turn}:
                    decoder.read(unread)
                replies = {row.index: row.completion.tokens for row in live}
                with hook.around_forward(replies):
                    last_tokens = [reply[-1] for reply in replies.values()]
                    logits = [decoder.advance(last_tokens)] if live else []  # [rows, vocabulary]
                # Waiting until several slots are free lets the newcomers share a prefill.
                free = slots - len(live)
                if waiting and free >= min(max(slots // 4, 1), len(waiting)):
                    admitted = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                    logits.append(decoder.admit([prompts[index] for index in admitted]))
                    live += [_Row(n, completions[n], random_stream(seed, n)) for n in admitted]
                    replies |= {n: completions[n].tokens for n in admitted}
                draws = [row.stream.random() for row in live]
                adjusted = hook.adjust(torch.cat(logits) if logits[1:] else logits[0], replies)
                tokens, logprobs = choose_tokens(adjusted, draws, sampling)
                advance(len(live) * per_token)
                for slot in reversed(range(len(live))):
                    row, completion = live[slot], live[slot].completion
                    completion.tokens.append(tokens[slot])
                    completion.logprobs.append(logprobs[slot])
                    row.in_turn += 1
                    stopped = tokens[slot] in self.model.chat.stop_ids
                    if stopped and turn_handler and row.begin_next_turn(turn_handler):
                        continue
                    if (paused := hook.pauses(row.index, completion.tokens)) or stopped:
                        completion.ending = Ending.STOPPED if stopped else Ending.PAUSED
                    if stopped or paused or row.in_turn == limit:
                        decoder.remove(slot)
                        remove_by_swap(live, slot)
                        advance(1 - len(completion.tokens) * per_token)
        return list(completions.values())


@contextmanager
def decoding(
    model: LanguageModel,
    prompts: Sequence[ModelInput],
    slots: int,
    new_tokens: int,
    activation_cache: ActivationCache | None = None,
    room: int | None = None,
) -> Iterator[Decoder]:
    """A decoder for up to `slots` of these prompts at once, each with up to `new_tokens` more.

    Rows that take several such turns may gain up to `room` tokens.
    """
    if model.device.type == "cpu":
        with cpu_decoding(model, prompts, slots, new_tokens, activation_cache, room) as decoder:
            yield decoder
        return
    cast = {linear: cast_linear(linear, model.dtype) for linear in plain_linears(model.network)}
    with torch.no_grad(), replacing_forwards(cast):
        if not model.shares_prefixes:
            yield PlainDecoder(model)
        elif model.device.type == "cuda":
            longest = max(map(len, prompts)) + (room or new_tokens)
            with cuda_decoding(model, slots, longest) as decoder:
                yield decoder
        else:
            yield SharedPrefixDecoder(model, SlotCache(slots, model.device))


def choose_tokens(
    logits: Tensor, draws: list[float], sampling: Sampling
) -> tuple[list[int], list[float]]:
    """Each row's token and its log-probability, from a uniform draw in [0, 1) for each row."""
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = eligible = logits.softmax(-1)  # [rows, vocabulary]
    if probabilities[:, 0].isnan().any():
        raise ReflectoryError(
            "The model's predictions are not finite. If it is being trained, it has diverged: "
            "lower the learning rate."
        )
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        eligible = eligible.scatter(
            -1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p)
        )
    # A running total over the whole vocabulary is slow, so a block is chosen and then a token.
    if short := -logits.shape[-1] % BLOCK:
        eligible = torch.nn.functional.pad(eligible, (0, short))
    blocks, rows = eligible.unflatten(-1, (-1, BLOCK)), torch.arange(len(logits))
    if sampling.temperature == 0:
        block = blocks.amax(-1).argmax(-1)
        token = blocks[rows, block].argmax(-1)
    else:
        block, shares = _inverse_cdf(blocks.sum(-1), logits.new_tensor(draws))
        token, _ = _inverse_cdf(blocks[rows, block], shares)
    tokens = block * BLOCK + token
    return tokens.tolist(), probabilities[rows, tokens].log().tolist()


def _inverse_cdf(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the entry at this share of its total, and how far into that entry it is."""
    # A GPU's parallel sums can rise over an entry of no weight, which must never be chosen.
    totals = (weights.cumsum(-1) * (weights > 0)).cummax(-1).values
    # A share that rounded up to 1 would land past the last entry.
    reached = shares.clamp(0, 1 - 1e-7)[:, None] * totals[:, -1:]
    entry = torch.searchsorted(totals, reached, right=True)
    left = (totals.gather(-1, entry) - reached) / weights.gather(-1, entry)
    return entry[:, 0], 1 - left[:, 0]
