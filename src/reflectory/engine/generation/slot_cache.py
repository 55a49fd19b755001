"""Cached keys and values with one slot for each row, and attention to them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.attention.backends import (
    AttentionOptions,
    OnKeys,
    additive_mask,
    masked_attention,
)
from reflectory.engine.attention.prefix_tree import Indices
from reflectory.engine.model_input import ModelInput
from reflectory.engine.transfer import upload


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
