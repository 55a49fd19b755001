"""Advancing a changing set of rows by one token at a time, on cached keys and values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from os.path import commonprefix
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.attention.backends import (
    AttentionOptions,
    OnKeys,
    additive_mask,
    masked_attention,
)
from reflectory.engine.attention.prefix_tree import Indices, PrefixTree, cut_by_tokens
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens, has_images
from reflectory.engine.transfer import upload
from reflectory.engine.vision import rope_offset

PREFILL_TOKENS = 1024  # the most that one forward pass reads of prompts or observations
CUDA_PREFILL_TOKENS = 4096  # a GPU would finish fewer before the host has launched their kernels


class Decoder(Protocol):
    def admit(self, prompts: Sequence[ModelInput]) -> Tensor:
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


def prefill_tokens(model: LanguageModel) -> int:
    return CUDA_PREFILL_TOKENS if model.device.type == "cuda" else PREFILL_TOKENS


def passes(tokens: Mapping[int, Tokens], model: LanguageModel) -> Iterator[dict[int, Tokens]]:
    """Rows to read together. They are alike in length, so that they pad little."""
    rows = sorted(tokens, key=lambda row: -len(tokens[row]))
    while rows:
        together = max(prefill_tokens(model) // len(tokens[rows[0]]), 1)
        yield {row: tokens[row] for row in rows[:together]}
        del rows[:together]


def cast_linear(linear: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """With its weight cast once. Autocast would cast it again for every token."""
    return partial(nn.functional.linear, weight=linear.weight.detach().to(dtype), bias=linear.bias)


class SharedPrefixDecoder:
    """Reads what prompts have in common once, and advances all rows in one forward pass."""

    def __init__(self, model: LanguageModel, cache: "SlotCache") -> None:
        self.model, self.cache = model, cache
        self.lengths: list[int] = []  # the tokens that each row has in the cache

    def admit(self, prompts: Sequence[ModelInput]) -> Tensor:
        last_hidden: dict[int, Tensor] = {}
        # Each pass reads what all prompts share again, so long examples must not fill it.
        shared = len(commonprefix([prompt.ids for prompt in prompts]))  # noqa: RUF071
        for chosen in cut_by_tokens(prompts, max(prefill_tokens(self.model), 2 * shared)):
            slots = [len(self.lengths) + index for index in chosen]
            together = [prompts[index] for index in chosen]
            hidden = self._prefill(PrefixTree(together), together, slots)
            last_hidden.update(zip(chosen, hidden, strict=True))
        self.lengths += map(len, prompts)
        return self.model.logits(torch.stack([last_hidden[i] for i in range(len(prompts))]))

    def _prefill(self, tree: PrefixTree, prompts: list[ModelInput], slots: list[int]) -> Tensor:
        backend = self.model.attention_backend(tree, self.cache.storing(prompts, tree.paths, slots))
        hidden = self.model.run_trunk(tree.tokens, tree.positions, backend)
        return hidden[upload([int(path[-1]) for path in tree.paths], self.model.device)]

    def advance(self, tokens: list[int]) -> Tensor:
        logits = self._next_logits(tokens)
        self.lengths = [length + 1 for length in self.lengths]
        return logits

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        for together in passes(tokens, self.model):
            self._continue(together)

    def _continue(self, tokens: dict[int, Tokens]) -> None:
        starts, counts = [self.lengths[row] for row in tokens], [*map(len, tokens.values())]
        backend = self.cache.continuing([*tokens], starts, counts)
        self.model.run_trunk([*chain(*tokens.values())], backend.positions, backend)
        for row, count in zip(tokens, counts, strict=True):
            self.lengths[row] += count

    def _next_logits(self, tokens: list[int]) -> Tensor:
        inputs = upload([tokens, self.lengths], self.model.device)
        return self.model.logits(self._step(inputs, max(self.lengths) + 1))

    def _step(self, inputs: Tensor, span: int) -> Tensor:
        """[rows, hidden size]"""
        tokens, positions = inputs  # each [rows]
        self.cache.begin_step(positions, span)
        return self.model.run_trunk(tokens, positions, self.cache)

    def remove(self, row: int) -> None:
        self.cache.remove(row, len(self.lengths) - 1, self.lengths[-1])
        remove_by_swap(self.lengths, row)


class PlainDecoder:
    """Runs each row alone on the model's own cache: slow, and right for any architecture."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.rows: list[tuple[list[int], dict[str, Any]]] = []  # tokens so far, and their state

    def admit(self, prompts: Sequence[ModelInput]) -> Tensor:
        first = len(self.rows)
        self.rows += [([], {}) for _ in prompts]
        return torch.cat([self._feed(row, prompt.ids) for row, prompt in enumerate(prompts, first)])

    def advance(self, tokens: list[int]) -> Tensor:
        return torch.cat([self._feed(row, [token]) for row, token in enumerate(tokens)])

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        for row, fresh in tokens.items():
            if has_images(fresh):  # they can change the positions of all that follows
                self.rows[row][1].clear()
                self._feed(row, fresh)
                continue
            for token in fresh:  # recurrent layers take only one at a time after their first call
                self._feed(row, [token])

    def remove(self, row: int) -> None:
        remove_by_swap(self.rows, row)

    def _feed(self, row: int, fresh: Tokens) -> Tensor:
        seen, state = self.rows[row]
        seen += fresh
        if (cache := state.get("cache")) is None:  # a model that gives none reads its row again
            given = self.model.padded([seen])
        else:
            given = {"input_ids": upload([fresh], self.model.device), "cache": cache}
        with self.model.autocast(), rope_offset(self.model.network, state):
            output = self.model.network(**given, use_cache=True)
        state["cache"] = getattr(output, "cache", None)
        return self.model.fit_to_vocabulary(output.logits[:, -1])


class SlotCache:
    """Keys and values for decoding, one slot per live row. Live rows fill the first slots.

    It is also the attention backend of a decoding step.
    """

    def __init__(self, slots: int, device: torch.device, capacity: int = 0) -> None:
        self.slots, self.device, self.capacity = slots, device, capacity
        # Per layer: keys and values, each [slots, key heads, capacity, head size]
        self.layers: dict[nn.Module, list[Tensor]] = {}
        self._positions = self._rows = torch.empty(0)
        self._length = 0
        self._masks: dict[int | None, Tensor] = {}

    def zeros(self, heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        """Room for one layer's keys, or for its values."""
        shape = self.slots, heads, self.capacity, head_size
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def reserve(self, length: int) -> None:
        """If it has to grow, it leaves room to grow further."""
        if length > self.capacity:
            self.capacity = length + max(32, length // 4)
            for stored in self.layers.values():
                for part, old in enumerate(stored):
                    stored[part] = self.zeros(old.shape[1], old.shape[3], old.dtype)
                    stored[part][:, :, : old.shape[2]] = old

    def write(self, layer: nn.Module, slots: Tensor, positions: Tensor, *pair: Tensor) -> None:
        """Store keys and values, each [1, key heads, tokens, head size]."""
        if layer not in self.layers:
            self.layers[layer] = [self.zeros(new.shape[1], new.shape[3], new.dtype) for new in pair]
        for stored, new in zip(self.layers[layer], pair, strict=True):
            stored[slots, :, positions] = new[0].transpose(0, 1)

    def storing(
        self, prompts: Sequence[ModelInput], paths: list[Indices], slots: list[int]
    ) -> OnKeys:
        """What puts these prompts in these slots, given their tree's keys and values."""
        lengths, on_device = list(map(len, prompts)), partial(upload, device=self.device)
        self.reserve(max(lengths))
        nodes, owners = on_device(np.concatenate(paths)), on_device(np.repeat(slots, lengths))
        positions = on_device(np.concatenate([np.arange(length) for length in lengths]))

        def store(layer: nn.Module, key: Tensor, value: Tensor) -> None:
            self.write(layer, owners, positions, key[:, :, nodes], value[:, :, nodes])

        return store

    def remove(self, slot: int, last: int, length: int) -> None:
        """The last live row, which has `length` tokens, takes this one's slot."""
        for stored in self.layers.values() if slot != last else ():
            for tensor in stored:
                tensor[slot, :, :length] = tensor[last, :, :length]

    def continuing(
        self, slots: Sequence[int], starts: Sequence[int], counts: Sequence[int]
    ) -> "ContinuationAttention":
        return ContinuationAttention(self, slots, starts, counts)

    def begin_step(self, positions: Tensor, length: int) -> None:
        """Prepare to attend from one new token per row, at these positions below `length`."""
        self.reserve(length)
        self._positions, self._length = positions, length
        self._rows = torch.arange(len(positions), device=self.device)
        self._masks = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.write(layer, self._rows, self._positions, key, value)
        if (window := options.window) not in self._masks:
            age = self._positions[:, None] - torch.arange(self._length, device=self.device)
            visible = (age >= 0) & (age < (window or self._length))
            self._masks[window] = additive_mask(visible, query)[:, None, None]
        _, heads, rows, head_size = query.shape
        keys, values = (stored[:rows, :, : self._length] for stored in self.layers[layer])
        # The heads that share a key head act as its queries, so keys are never copied per head.
        grouped = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, head_size)
        output = self._attend(layer, grouped, keys, values, self._masks[window], options)
        return output.reshape(1, rows, heads, -1)

    def _attend(
        self,
        layer: nn.Module,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        return masked_attention(query, keys, values, mask, options)


class ContinuationAttention:
    """The attention backend for reading several tokens in each row, such as an observation.

    Each of these slots has `starts` tokens and gets `counts` more, given as one flat row.
    """

    def __init__(
        self, cache: SlotCache, slots: Sequence[int], starts: Sequence[int], counts: Sequence[int]
    ) -> None:
        # All indices are worked out on the host, which would have to wait to learn them from a GPU.
        on_device = partial(upload, device=cache.device)
        self.cache, self.most_new = cache, max(counts)
        self.span = int(np.add(starts, counts).max())
        cache.reserve(self.span)
        # [slots, most new tokens]. Padding attends like a real token, and is then dropped.
        grid = np.add.outer(starts, np.arange(self.most_new))
        is_real = np.greater.outer(counts, np.arange(self.most_new))
        self.slots, self.grid = on_device(slots), on_device(grid.clip(max=self.span - 1))
        # Each is [tokens]: its slot, its position there, and its place in the flattened grid.
        found = np.repeat(slots, counts), grid[is_real], np.flatnonzero(is_real)
        self.owners, self.positions, self.places = map(on_device, found)
        self.masks: dict[int | None, Tensor] = {}  # by window

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.cache.write(layer, self.owners, self.positions, key, value)
        keys, values = (stored[self.slots, :, : self.span] for stored in self.cache.layers[layer])
        if (window := options.window) not in self.masks:
            age = self.grid[..., None] - torch.arange(self.span, device=self.cache.device)
            visible = (age >= 0) & (age < (window or self.span))
            self.masks[window] = additive_mask(visible, query)[:, None]
        padded = query.new_zeros(*self.grid.shape, query.shape[1], query.shape[3])
        padded.flatten(0, 1)[self.places] = query[0].transpose(0, 1)
        output = masked_attention(padded.transpose(1, 2), keys, values, self.masks[window], options)
        return output.transpose(1, 2).flatten(0, 1)[self.places][None]
