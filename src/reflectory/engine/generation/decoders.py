"""Advancing a changing set of rows by one token at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

from reflectory.engine.attention.prefix_tree import PrefixTree, Tokens, cut_by_tokens
from reflectory.engine.cpu.activation_cache import ActivationCache
from reflectory.engine.cpu.linears import prepared_for_decoding
from reflectory.engine.generation.caches import ContinuationAttention, GroupedCache, SlotCache
from reflectory.engine.generation.cuda_graphs import DecodeFunction, GraphRecorder
from reflectory.engine.model import LanguageModel

PREFILL_TOKENS = 1024
SHORTEST_SPAN = 256
TAPED_TURNS = 8  # what an average episode takes beyond so many full turns is computed again
GROUPED_FROM = 128  # repeated prompt tokens a row; below it, attending twice costs what it saves


class Decoder(Protocol):
    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        """Append rows, and return [new rows, vocabulary] logits for their first tokens."""

    def advance(self, tokens: list[int]) -> Tensor:
        """Feed each row a token, and return [rows, vocabulary] logits for the next."""

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        """Feed some rows several tokens each."""

    def remove(self, row: int) -> None:
        """Drop a row. The last row takes its place."""


def remove_by_swap(rows: list[Any], index: int) -> None:
    rows[index] = rows[-1]
    rows.pop()


class SharedPrefixDecoder:
    def __init__(self, model: LanguageModel, cache: SlotCache) -> None:
        self.model, self.cache = model, cache
        self.lengths: list[int] = []

    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        last_hidden: dict[int, Tensor] = {}
        for chosen in cut_by_tokens(prompts, PREFILL_TOKENS):
            slots = [len(self.lengths) + index for index in chosen]
            together = [prompts[index] for index in chosen]
            hidden = self._prefill(PrefixTree(together), together, slots)
            last_hidden.update(zip(chosen, hidden, strict=True))
        self.lengths += map(len, prompts)
        return self.model.logits(torch.stack([last_hidden[i] for i in range(len(prompts))]))

    def _prefill(self, tree: PrefixTree, prompts: list[Tokens], slots: list[int]) -> Tensor:
        layout = self.model.layout(tree, self.cache.storing(prompts, tree.paths, slots))
        hidden = self.model.run_trunk(tree.tokens, tree.positions, layout)
        return hidden[[int(path[-1]) for path in tree.paths]]

    def advance(self, tokens: list[int]) -> Tensor:
        logits = self._next_logits(tokens)
        self.lengths = [length + 1 for length in self.lengths]
        return logits

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        rows = sorted(tokens, key=lambda row: -len(tokens[row]))  # alike in length, to pad little
        while rows:
            together = max(PREFILL_TOKENS // len(tokens[rows[0]]), 1)
            self._continue({row: tokens[row] for row in rows[:together]})
            del rows[:together]

    def _continue(self, tokens: dict[int, Tokens]) -> None:
        starts, counts = [self.lengths[row] for row in tokens], [*map(len, tokens.values())]
        layout = ContinuationAttention(self.cache, [*tokens], starts, counts)
        self.model.run_trunk([*chain(*tokens.values())], layout.positions, layout)
        for row, count in zip(tokens, counts, strict=True):
            self.lengths[row] += count

    def _next_logits(self, tokens: list[int]) -> Tensor:
        inputs = torch.tensor([tokens, self.lengths], device=self.model.device)
        return self._step(inputs, max(self.lengths) + 1)

    def _step(self, inputs: Tensor, span: int) -> Tensor:
        tokens, positions = inputs  # each [rows]
        self.cache.begin_step(positions, span)
        return self.model.logits(self.model.run_trunk(tokens, positions, self.cache))

    def remove(self, row: int) -> None:
        self.cache.remove(row, len(self.lengths) - 1, self.lengths[-1])
        remove_by_swap(self.lengths, row)


class ActivationCachingDecoder(SharedPrefixDecoder):
    """Notes where on the tape each row's tokens are."""

    def __init__(
        self, model: LanguageModel, cache: SlotCache, activation_cache: ActivationCache
    ) -> None:
        super().__init__(model, cache)
        self.activation_cache = activation_cache
        self.taped: dict[int, list[tuple[int, int]]] = {}  # by slot: each token, and its place

    def _prefill(self, tree: PrefixTree, prompts: list[Tokens], slots: list[int]) -> Tensor:
        places = self.activation_cache.next_rows(len(tree.tokens))
        for slot, prompt, path in zip(slots, prompts, tree.paths, strict=True):
            self.taped[slot] = list(zip(prompt, places[path], strict=True))
        return super()._prefill(tree, prompts, slots)

    def _continue(self, tokens: dict[int, Tokens]) -> None:
        places = iter(self.activation_cache.next_rows(sum(map(len, tokens.values()))))
        for slot, fresh in tokens.items():
            self.taped[slot] += zip(fresh, places, strict=False)
        super()._continue(tokens)

    def _next_logits(self, tokens: list[int]) -> Tensor:
        for slot, place in enumerate(self.activation_cache.next_rows(len(tokens))):
            self.taped[slot].append((tokens[slot], place))
        return super()._next_logits(tokens)

    def remove(self, row: int) -> None:
        tokens, places = zip(*self.taped[row], strict=True)
        self.activation_cache.rows_of[tokens] = places
        self.taped[row] = self.taped[len(self.lengths) - 1]
        super().remove(row)


class StaticDecoder(SharedPrefixDecoder):
    """Keeps every tensor in place and pads steps to a few shapes, so that they can be replayed."""

    def __init__(
        self,
        model: LanguageModel,
        slots: int,
        longest: int,
        record: Callable[[DecodeFunction], DecodeFunction],
    ) -> None:
        super().__init__(model, SlotCache(slots, model.device))
        self.cache.reserve(longest)
        self.record = record
        self.inputs = torch.zeros(2, slots, dtype=torch.long, device=model.device)
        self.steps: dict[tuple[int, int], DecodeFunction] = {}

    def _next_logits(self, tokens: list[int]) -> Tensor:
        rows = min(_next_power(len(tokens), 4), self.cache.slots)
        span = min(_next_power(max(*self.lengths, SHORTEST_SPAN - 1) + 1, 2), self.cache.capacity)
        # Padding rows write into free slots, which the next prompt to come there overwrites.
        padding = [0] * (rows - len(tokens))
        self.inputs[:, :rows] = torch.tensor([tokens + padding, self.lengths + padding])
        if (rows, span) not in self.steps:
            self.steps[rows, span] = self.record(partial(self._step, self.inputs[:, :rows], span))
        return self.steps[rows, span]()[: len(tokens)]


def _next_power(number: int, base: int) -> int:
    return next(power for exponent in range(64) if (power := int(base**exponent)) >= number)


class PlainDecoder:
    """Runs each row alone on the model's own cache: slow, and right for any architecture."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.rows: list[tuple[list[int], Any]] = []  # tokens so far, and the cache of them

    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        first = len(self.rows)
        self.rows += [([], None) for _ in prompts]
        return torch.cat([self._feed(row, prompt) for row, prompt in enumerate(prompts, first)])

    def advance(self, tokens: list[int]) -> Tensor:
        return torch.cat([self._feed(row, [token]) for row, token in enumerate(tokens)])

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        for row, fresh in tokens.items():
            for token in fresh:  # recurrent layers take only one at a time after their first call
                self._feed(row, [token])

    def remove(self, row: int) -> None:
        remove_by_swap(self.rows, row)

    def _feed(self, row: int, fresh: Tokens) -> Tensor:
        seen, cache = self.rows[row]
        seen += fresh
        # A model that hands back no cache reads its whole row again.
        ids = torch.tensor([seen if cache is None else fresh], device=self.model.device)
        options = {} if cache is None else {"cache": cache}
        with self.model.autocast():
            output = self.model.network(input_ids=ids, use_cache=True, **options)
        self.rows[row] = seen, getattr(output, "cache", None)
        return self.model.real_tokens(output.logits[:, -1])


@contextmanager
def decoding(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    slots: int,
    new_tokens: int,
    activation_cache: ActivationCache | None,
    room: int | None = None,
) -> Iterator[Decoder]:
    """For up to `slots` of these prompts at once, each with up to `new_tokens` more.

    Rows that take several such turns may gain up to `room` tokens.
    """
    cache = SlotCache(slots, model.device) if room else _cache_for(model, prompts, slots)
    # Inference mode saves a CPU a twentieth of each step, which is many small operations.
    untracked = torch.inference_mode if model.device.type == "cpu" else torch.no_grad
    with untracked(), prepared_for_decoding(model.network, model.dtype):
        if not model.shares_prefixes:
            yield PlainDecoder(model)
        elif model.device.type == "cuda":
            with torch.cuda.device(model.device):
                longest = max(map(len, prompts)) + (room or new_tokens)
                decoder = StaticDecoder(model, slots, longest, GraphRecorder(model))
                yield decoder
                decoder.steps.clear()  # they refer to the decoder, and would keep its cache alive
        elif activation_cache:
            usual = min(room or new_tokens, TAPED_TURNS * new_tokens)
            read = sum(map(len, set(map(tuple, prompts)))) + len(prompts) * usual
            # A group whose rows are admitted at different times has its prompt read again.
            with activation_cache.recording(read if len(prompts) <= slots else read + read // 2):
                yield ActivationCachingDecoder(model, cache, activation_cache)
        else:
            yield SharedPrefixDecoder(model, cache)


def _cache_for(model: LanguageModel, prompts: Sequence[Tokens], slots: int) -> SlotCache:
    distinct = set(map(tuple, prompts))
    repeated = sum(map(len, prompts)) - sum(map(len, distinct))
    worth_it = len(prompts) >= 4 * len(distinct) and repeated >= GROUPED_FROM * len(prompts)
    if worth_it and model.device.type == "cpu" and model.windows == {None}:
        return GroupedCache(slots, len(distinct), model.device)
    return SlotCache(slots, model.device)
