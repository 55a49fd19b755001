"""Attention over a prefix tree, plugged into transformers' own models.

The model sees one flat row of tokens with explicit positions. A `Layout`, passed down with the
forward call, knows which tokens belong together.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from reflectory.engine.attention.prefix_tree import PrefixTree

IMPLEMENTATION = "reflectory"
# Arguments with which a model asks for more than softmax attention in a window.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")

OnKeys = Callable[[nn.Module, Tensor, Tensor], None]


class AttentionBackend(Protocol):
    def attend(
        self,
        layer: nn.Module,
        query: Tensor,  # [1, heads, tokens, head size]
        key: Tensor,  # [1, key heads, tokens, head size]
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:  # [1, tokens, heads, head size]
        ...


def attention_forward(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("this model's attention needs transformers' own implementation")
    # Under autocast, rotating them has promoted queries and keys to float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return layout.attend(layer, query, key, value, scaling, sliding_window), None


class TreeAttention:
    """Each node attends to its ancestors. `on_keys` sees every layer's keys and values."""

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        on_keys: OnKeys | None = None,
    ) -> None:
        self.tree, self.device, self.on_keys = tree, device, on_keys
        self.blocks = list(tree.blocks())
        self.gathered = torch.from_numpy(np.concatenate([b.keys for b in self.blocks])).to(device)
        self.masks: dict[int | None, list[Tensor]] = {}  # by window

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        if self.on_keys:
            self.on_keys(layer, key, value)
        if window not in self.masks:
            visible = (self.tree.visibility(block, window) for block in self.blocks)
            self.masks[window] = [additive_mask(torch.from_numpy(v), query) for v in visible]
        # One gather and one split: slicing per block would cost a full-size gradient per block.
        key_counts = [len(block.keys) for block in self.blocks]
        pieces = zip(
            query.split([len(block.queries) for block in self.blocks], dim=2),
            key.index_select(2, self.gathered).split(key_counts, dim=2),
            value.index_select(2, self.gathered).split(key_counts, dim=2),
            self.masks[window],
            strict=True,
        )
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            for q, k, v, mask in pieces
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def additive_mask(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible.to(like.device), -torch.inf)
