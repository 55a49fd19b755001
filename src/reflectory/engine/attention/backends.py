"""Attention over a prefix tree, plugged into transformers' own models.

The model sees one flat row of tokens with explicit positions. An `AttentionBackend`, passed down
with the forward call, knows which tokens belong together.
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

# Receives each layer's keys and values, so that a decoder can put them in its cache.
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
    attention_backend: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """What transformers calls in each layer, in place of its own attention."""
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("this model's attention needs transformers' own implementation")
    # Under autocast, rotating them has promoted queries and keys to float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return attention_backend.attend(layer, query, key, value, scaling, sliding_window), None


class TreeAttention:
    """Each node attends to its ancestors."""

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


def flash_kernel(*arguments: Any, **options: Any) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    # The kernel always lets query heads share key heads. Torch 2.11 has no flag to allow it.
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}):
        options["enable_gqa"] = True
    return varlen_attn(*arguments, **options)


class FusedTreeAttention:
    """The same attention in one FlashAttention call, for CUDA.

    In depth-first order, each sequence adds one run of nodes, which attends to its own path.
    The kernel aligns a run with the end of its keys, so no mask is ever built.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        on_keys: OnKeys | None = None,
        kernel: Callable[..., Tensor] = flash_kernel,
    ) -> None:
        self.on_keys, self.kernel = on_keys, kernel
        paths = dict(sorted({int(path[-1]) + 1: path for path in tree.paths}.items()))
        query_bounds = np.array([0, *paths])
        key_bounds = np.cumsum([0, *map(len, paths.values())])
        self.gathered = torch.from_numpy(np.concatenate([*paths.values()])).to(device)
        both = query_bounds, key_bounds
        self.bounds = [torch.tensor(bounds, dtype=torch.int32, device=device) for bounds in both]
        self.longest = [int(np.diff(bounds).max()) for bounds in both]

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
        # Each is now [tokens, heads, head size].
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        output = self.kernel(
            query.contiguous(),
            key.index_select(0, self.gathered),
            value.index_select(0, self.gathered),
            *self.bounds,
            *self.longest,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
        )
        return output[None]
