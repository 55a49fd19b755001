"""Reading several more tokens into rows that are already in the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from reflectory.engine.attention import additive_mask
from reflectory.engine.caches import SlotCache


class ContinuationLayout:
    """Each of these slots has `starts` tokens and gets `counts` more, given as one flat row."""

    def __init__(
        self, cache: SlotCache, slots: Sequence[int], starts: Sequence[int], counts: Sequence[int]
    ) -> None:
        self.cache = cache
        self.slots, first, added = torch.tensor([slots, starts, counts], device=cache.device)
        offsets = torch.arange(max(counts), device=cache.device)
        # [slots, most new tokens]. Padding attends like a real token, and is then dropped.
        self.is_real, self.grid = offsets < added[:, None], first[:, None] + offsets
        self.positions = self.grid[self.is_real]
        self.span = int(self.positions.max()) + 1
        cache.reserve(self.span)

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        owners = self.slots[:, None].expand_as(self.grid)[self.is_real]
        self.cache.write(layer, owners, self.positions, key, value)
        keys, values = (stored[self.slots, :, : self.span] for stored in self.cache.layers[layer])
        padded = query.new_zeros(*self.grid.shape, query.shape[1], query.shape[3])
        padded[self.is_real] = query[0].transpose(0, 1)
        age = self.grid[..., None].clamp(max=self.span - 1) - torch.arange(self.span).to(self.grid)
        mask = additive_mask((age >= 0) & (age < (window or self.span)), query)[:, None]
        output = scaled_dot_product_attention(
            padded.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)[self.is_real][None]
