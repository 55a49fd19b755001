"""Sampling replies. Nothing is inherited from a model's own generation config."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan, nan

import numpy as np
import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.attention.prefix_tree import Tokens
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.cpu.activation_cache import ActivationCache
from reflectory.engine.generation.decoders import decoding, remove_by_swap
from reflectory.engine.generation.generator import (
    Completion,
    DecodingHook,
    Sampling,
    TurnHandler,
)
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.trajectory import Ending
from reflectory.errors import ReflectoryError
from reflectory.progress import progress
from reflectory.seeding import random_stream

BLOCK = 128


@dataclass
class _Row:
    index: int
    completion: Completion
    stream: np.random.Generator
    in_turn: int = 0  # tokens written since it last read any
    unread: Tokens = ()  # those that the cache lacks, besides the last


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

    def generate(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        seed: int,
        *,
        label: str | None = None,
        turn_handler: TurnHandler | None = None,
        hook: DecodingHook | None = None,
    ) -> list[Completion]:
        extras = self.activation_cache, turn_handler, hook
        return sample(self.model, prompts, sampling, seed, label, *extras)

    def sync_weights(self, policy: LanguageModel) -> None:
        self.model = policy


def sample(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    activation_cache: ActivationCache | None = None,
    turn_handler: TurnHandler | None = None,
    hook: DecodingHook | None = None,
) -> list[Completion]:
    """One completion per prompt. Finished rows make room for waiting ones.

    Each row draws from a stream of its own, so neither its batch-mates nor the number of
    processes changes its luck.
    """
    own = {index: prompts[index] for index in distributed.rank_range(len(prompts))}
    extras = activation_cache, turn_handler, hook or DecodingHook()
    made = _complete(model, own, sampling, seed, label, *extras) if own else []
    completions = [
        completion for part in distributed.all_gather_object(made) for completion in part
    ]
    TOKENS_SPENT["sampled"] += sum(not isnan(p) for made in completions for p in made.logprobs)
    return completions


def _complete(
    model: LanguageModel,
    prompts: dict[int, Tokens],
    sampling: Sampling,
    seed: int,
    label: str | None,
    activation_cache: ActivationCache | None,
    turn_handler: TurnHandler | None,
    hook: DecodingHook,
) -> list[Completion]:
    completions = {index: Completion() for index in prompts}
    waiting, live = deque(prompts), list[_Row]()
    slots, limit = min(sampling.batch_rows, len(prompts)), sampling.max_new_tokens
    room = max(turn_handler.room, limit) if turn_handler else None
    # Replies end in bursts, so counting only finished ones would misjudge the time left.
    per_token = 0 if turn_handler else 1 / limit
    with (
        decoding(model, [*prompts.values()], slots, limit, activation_cache, room) as decoder,
        progress(label, len(prompts)) as advance,
    ):
        while live or waiting:
            if unread := {slot: row.unread for slot, row in enumerate(live) if not row.in_turn}:
                decoder.read(unread)
            replies = {row.index: row.completion.tokens for row in live}
            with hook.reading(replies):
                logits = [decoder.advance([own[-1] for own in replies.values()])] if live else []
            # Waiting until several slots are free lets the newcomers share a prefill.
            if waiting and slots - len(live) >= min(max(slots // 4, 1), len(waiting)):
                admitted = [waiting.popleft() for _ in range(min(slots - len(live), len(waiting)))]
                logits.append(decoder.admit([prompts[index] for index in admitted]))
                live += [_Row(n, completions[n], random_stream(seed, n)) for n in admitted]
                replies |= {n: completions[n].tokens for n in admitted}
            draws = [row.stream.random() for row in live]
            adjusted = hook.adjust(torch.cat(logits) if logits[1:] else logits[0], replies)
            tokens, logprobs = choose_tokens(adjusted, draws, sampling)
            advance(len(live) * per_token)
            for slot in reversed(range(len(live))):
                row, made = live[slot], live[slot].completion
                made.tokens.append(tokens[slot])
                made.logprobs.append(logprobs[slot])
                row.in_turn += 1
                stopped = tokens[slot] in model.chat.stop_ids
                if stopped and turn_handler and _goes_on(row, turn_handler):
                    continue
                if (paused := hook.pauses(row.index, made.tokens)) or stopped:
                    made.ending = Ending.STOPPED if stopped else Ending.PAUSED
                if stopped or paused or row.in_turn == limit:
                    decoder.remove(slot)
                    remove_by_swap(live, slot)
                    advance(1 - len(made.tokens) * per_token)
    return list(completions.values())


def _goes_on(row: _Row, turn_handler: TurnHandler) -> bool:
    made = row.completion
    if heard := turn_handler.answer(row.index, made.tokens[-row.in_turn :]):
        row.unread, row.in_turn = [made.tokens[-1], *heard[:-1]], 0
        made.tokens += heard
        made.logprobs += [nan] * len(heard)
    return bool(heard)


def choose_tokens(
    logits: Tensor, draws: list[float], sampling: Sampling
) -> tuple[list[int], list[float]]:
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
        block, shares = _land(blocks.sum(-1), logits.new_tensor(draws))
        token, _ = _land(blocks[rows, block], shares)
    tokens = block * BLOCK + token
    return tokens.tolist(), probabilities[rows, tokens].log().tolist()


def _land(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the entry at this share of its total, and how far into that entry it is."""
    # A GPU's parallel sums can rise over an entry of no weight, which must never be chosen.
    totals = (weights.cumsum(-1) * (weights > 0)).cummax(-1).values
    # A share that rounded up to 1 would land past the last entry.
    reached = shares.clamp(0, 1 - 1e-7)[:, None] * totals[:, -1:]
    entry = torch.searchsorted(totals, reached, right=True)
    left = (totals.gather(-1, entry) - reached) / weights.gather(-1, entry)
    return entry[:, 0], 1 - left[:, 0]
