"""Sampling replies in this process. Nothing is inherited from a model's own generation config."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from math import isnan, nan

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.cpu.decoding import cpu_decoding
from reflectory.engine.cpu.training import ActivationCache
from reflectory.engine.generation.batched_decoder import own_cache_decoder
from reflectory.engine.generation.decoders import (
    Decoder,
    SharedPrefixDecoder,
    cast_linear,
    remove_by_swap,
)
from reflectory.engine.generation.generator import (
    Completion,
    DecodingHook,
    Sampling,
    TurnHandler,
    spend_on,
)
from reflectory.engine.generation.slot_cache import SlotCache
from reflectory.engine.generation.static_decoder import cuda_decoding
from reflectory.engine.model import LanguageModel, plain_linears, replacing_forwards
from reflectory.engine.model_input import ModelInput, Tokens, has_images
from reflectory.engine.out_of_memory import shrinking_rows
from reflectory.engine.spending import Size
from reflectory.engine.trajectory import Ending
from reflectory.engine.transfer import upload
from reflectory.errors import ReflectoryError
from reflectory.progress import progress
from reflectory.seeding import random_stream

BLOCK = 128  # tokens of the vocabulary; see `choose_tokens`


@dataclass
class _Row:
    """A completion that is being decoded."""

    index: int  # of its prompt
    prompt: ModelInput
    stream: np.random.Generator
    completion: Completion = field(default_factory=Completion)
    in_turn: int = 0  # tokens written since the prompt or the last observation
    unread: Tokens = ()  # those that the cache lacks, besides the last
    is_finished: bool = False

    def __post_init__(self) -> None:
        self.draw = self.stream.random()  # for its next token, however many tries that takes

    @property
    def so_far(self) -> ModelInput:
        return self.prompt.extended(new) if (new := self.completion.tokens) else self.prompt

    def write(self, token: int, logprob: float) -> None:
        self.completion.tokens.append(token)
        self.completion.logprobs.append(logprob)
        self.in_turn += 1
        self.draw = self.stream.random()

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
        own = distributed.rank_range(len(prompts))
        rows = [_Row(index, prompts[index], random_stream(seed, index)) for index in own]
        with progress(label if rows else None, len(rows)) as advance:
            job = _Job(self.model, rows, sampling, seed, advance, turn_handler, hook)
            made = job.run(self.activation_cache) if rows else []
        completions = list(chain(*distributed.all_gather_object(made)))
        spend_on(Size.of(self.model), prompts, completions)
        return completions


class _Job:
    """This process's part of one call of `generate`."""

    def __init__(
        self,
        model: LanguageModel,
        rows: list[_Row],
        sampling: Sampling,
        seed: int,
        advance: Callable[[float], None],
        turn_handler: TurnHandler | None,
        hook: DecodingHook | None,
    ) -> None:
        self.model, self.rows, self.sampling, self.seed = model, rows, sampling, seed
        self.advance, self.turn_handler = advance, turn_handler
        self.hook, self.is_hooked = hook or DecodingHook(), hook is not None
        limit = sampling.max_new_tokens
        self.room = max(turn_handler.room, limit) if turn_handler else limit
        # Replies end in bursts, so counting only finished ones would misjudge the time left.
        self.per_token = 0 if turn_handler else 1 / limit

    def run(self, activation_cache: ActivationCache | None) -> list[Completion]:
        caches = iter([activation_cache])  # a try that failed leaves it unfit for the next
        while not all(row.is_finished for row in self.rows):
            shrinking_rows(
                self.model,
                min(self.sampling.batch_rows, len(self.rows)),
                max(len(row.prompt) for row in self.rows) + self.room,
                lambda slots: self._finish_rows(slots, next(caches, None)),
            )
        return [row.completion for row in self.rows]

    def _finish_rows(self, slots: int, activation_cache: ActivationCache | None) -> None:
        """Those that an earlier try left unfinished go on from what they have."""
        for place, row in enumerate(self.rows):
            # A hook may have changed the states of a reply's tokens, which a prefill would miss.
            # So such a reply starts over, with the same draws. An episode's steps cannot be undone.
            written = len(row.completion.tokens)
            if self.is_hooked and not self.turn_handler and written and not row.is_finished:
                self.rows[place] = _Row(row.index, row.prompt, random_stream(self.seed, row.index))
                self.advance(-written * self.per_token)
        rows = [row for row in self.rows if not row.is_finished]
        inputs, slots = [row.so_far for row in rows], min(slots, len(rows))
        # What the longest has written counts as its prompt now.
        gained = max(map(len, inputs)) - max(len(row.prompt) for row in rows)
        new_tokens = min(self.sampling.max_new_tokens, self.room - gained)
        room = self.room - gained if self.turn_handler else None
        sees_images = any(has_images(one.ids) for one in inputs)
        with decoding(self.model, inputs, slots, new_tokens, activation_cache, room) as decoder:
            self._decode(decoder, deque(rows), slots, sees_images)

    def _decode(
        self, decoder: Decoder, waiting: deque[_Row], slots: int, sees_images: bool
    ) -> None:
        """Continuous batching: a row that has finished makes room for a waiting prompt."""
        hook, live = self.hook, list[_Row]()
        while live or waiting:
            if unread := {slot: row.unread for slot, row in enumerate(live) if not row.in_turn}:
                if not sees_images and any(map(has_images, unread.values())):
                    return  # this decoder was chosen for text, so the rows go on with another
                decoder.read(unread)
            replies = {row.index: row.completion.tokens for row in live}
            with hook.around_forward(replies):
                last_tokens = [reply[-1] for reply in replies.values()]
                logits = [decoder.advance(last_tokens)] if live else []  # [rows, vocabulary]
            # Waiting until several slots are free lets the newcomers share a prefill.
            free = slots - len(live)
            if waiting and free >= min(max(slots // 4, 1), len(waiting)):
                admitted = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                logits.append(decoder.admit([row.so_far for row in admitted]))
                live += admitted
                replies |= {row.index: row.completion.tokens for row in admitted}
            adjusted = hook.adjust(torch.cat(logits) if logits[1:] else logits[0], replies)
            tokens, logprobs = choose_tokens(adjusted, [row.draw for row in live], self.sampling)
            self.advance(len(live) * self.per_token)
            for slot in reversed(range(len(live))):
                self._write(live[slot], tokens[slot], logprobs[slot])
                if live[slot].is_finished:
                    decoder.remove(slot)
                    remove_by_swap(live, slot)

    def _write(self, row: _Row, token: int, logprob: float) -> None:
        row.write(token, logprob)
        stopped = token in self.model.chat.stop_ids
        if stopped and self.turn_handler and row.begin_next_turn(self.turn_handler):
            return
        if (paused := self.hook.pauses(row.index, row.completion.tokens)) or stopped:
            row.completion.ending = Ending.STOPPED if stopped else Ending.PAUSED
        if stopped or paused or row.in_turn == self.sampling.max_new_tokens:
            row.is_finished = True
            self.advance(1 - len(row.completion.tokens) * self.per_token)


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
        with (
            model.path_for(prompts),
            cpu_decoding(model, prompts, slots, new_tokens, activation_cache, room) as decoder,
        ):
            yield decoder
        return
    cast = {linear: cast_linear(linear, model.dtype) for linear in plain_linears(model.network)}
    # Not cuDNN's attention, which builds a plan for each new length.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with model.path_for(prompts), torch.no_grad(), replacing_forwards(cast), sdpa_kernel(kernels):
        if not model.shares_prefixes:
            yield own_cache_decoder(model)
        elif model.device.type == "cuda":
            longest = max(map(len, prompts)) + (room or new_tokens)
            with cuda_decoding(model, slots, longest) as decoder:
                yield decoder
        else:
            yield SharedPrefixDecoder(model, SlotCache(slots, model.device))


def choose_tokens(
    logits: Tensor, draws: list[float], sampling: Sampling
) -> tuple[list[int], list[float]]:
    """Each row's token and its log-probability, from a uniform draw in [0, 1) for each row.

    The host waits for the device once, at the end. Until then, NaN must not lead out of bounds.
    """
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = eligible = logits.softmax(-1)  # [rows, vocabulary]
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        eligible = eligible.scatter(
            -1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p)
        )
    # A running total over the whole vocabulary is slow, so a block is chosen and then a token.
    if short := -logits.shape[-1] % BLOCK:
        eligible = torch.nn.functional.pad(eligible, (0, short))
    blocks = eligible.unflatten(-1, (-1, BLOCK))
    rows = torch.arange(len(logits), device=logits.device)
    if sampling.temperature == 0:
        block = blocks.amax(-1).argmax(-1)
        token = blocks[rows, block].argmax(-1)
    else:
        block, shares = _inverse_cdf(blocks.sum(-1), upload(draws, logits.device, logits.dtype))
        token, _ = _inverse_cdf(blocks[rows, block], shares)
    tokens = (block * BLOCK + token).clamp(max=logits.shape[-1] - 1)
    # One download for both. Float32 holds any id below 16 million exactly.
    ids, logprobs = torch.stack([tokens.float(), probabilities[rows, tokens].log()]).tolist()
    if any(map(isnan, logprobs)):
        raise ReflectoryError(
            "The model's predictions are not finite. If it is being trained, it has diverged: "
            "lower the learning rate."
        )
    return list(map(int, ids)), logprobs


def _inverse_cdf(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the entry at this share of its total, and how far into that entry it is."""
    # A GPU's parallel sums can rise over an entry of no weight, which must never be chosen.
    totals = (weights.cumsum(-1) * (weights > 0)).cummax(-1).values
    # A share that rounded up to 1 would land past the last entry.
    reached = shares.clamp(0, 1 - 1e-7)[:, None] * totals[:, -1:]
    entry = torch.searchsorted(totals, reached, right=True).clamp(max=weights.shape[-1] - 1)
    left = (totals.gather(-1, entry) - reached) / weights.gather(-1, entry)
    return entry[:, 0], 1 - left[:, 0]
