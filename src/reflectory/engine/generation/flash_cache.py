"""A KV cache for CUDA, of which attention reads only the tokens that each row really has."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.attention.backends import AttentionOptions
from reflectory.engine.generation.slot_cache import ContinuationAttention, SlotCache
from reflectory.engine.transfer import upload


class FlashSlotCache(SlotCache):
    """In memory, a slot's tokens follow each other, which is how FlashAttention reads them."""

    def zeros(self, heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        shape = self.slots, self.capacity, heads, head_size
        return torch.zeros(shape, dtype=dtype, device=self.device).transpose(1, 2)

    def begin_step(self, positions: Tensor, length: int) -> None:
        super().begin_step(positions, length)
        bounds = torch.arange(len(positions) + 1, dtype=torch.int32, device=self.device)
        self._bounds = bounds, bounds * self.capacity, (positions + 1).int()

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.write(layer, self._rows, self._positions, key, value)
        return _attend(query, self.layers[layer], self._bounds, 1, self._length, options)

    def continuing(
        self, slots: Sequence[int], starts: Sequence[int], counts: Sequence[int]
    ) -> ContinuationAttention:
        return _FlashContinuation(self, slots, starts, counts)


class _FlashContinuation(ContinuationAttention):
    """The slots must come in rising order."""

    def __init__(
        self, cache: SlotCache, slots: Sequence[int], starts: Sequence[int], counts: Sequence[int]
    ) -> None:
        super().__init__(cache, slots, starts, counts)
        key_bounds = np.array([*slots, slots[-1] + 1]) * cache.capacity
        bounds = np.cumsum([0, *counts]), key_bounds, np.add(starts, counts)
        self.bounds = [upload(values, cache.device, torch.int32) for values in bounds]

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.cache.write(layer, self.owners, self.positions, key, value)
        stored = self.cache.layers[layer]
        return _attend(query, stored, self.bounds, self.most_new, self.span, options)


def _attend(
    query: Tensor,
    stored: Sequence[Tensor],
    bounds: Sequence[Tensor],
    most_queries: int,
    most_keys: int,
    options: AttentionOptions,
) -> Tensor:
    """`bounds` say where each row's queries start, where its keys start, and how many it has."""
    query_bounds, key_bounds, key_counts = bounds
    # Each is [slots x capacity, key heads, head size].
    keys, values = (part.transpose(1, 2).view(-1, part.shape[1], part.shape[3]) for part in stored)
    left, right = options.flash_window()
    if most_queries == 1 and left < 0:
        # A last token needs no mask. Only without one does the kernel read a key head once for
        # all its query heads, and divide a long row among the GPU's processors.
        right = -1
    # This is what `varlen_attn` calls, but that has no `seqused_k` in torch 2.11.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query[0].transpose(0, 1).contiguous(),
        keys,
        values,
        query_bounds,
        key_bounds,
        most_queries,
        most_keys,
        dropout_p=0.0,
        is_causal=(left, right) == (-1, 0),
        return_debug_mask=False,
        scale=options.scale,
        window_size_left=left,
        window_size_right=right,
        seqused_k=key_counts,
    )[0]
    return output[None]
