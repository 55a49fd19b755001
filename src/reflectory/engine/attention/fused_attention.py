"""Attention over a prefix tree in one FlashAttention call, for CUDA."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.attention.prefix_tree import PrefixTree
from reflectory.engine.attention.tree_attention import OnKeys


def flash_kernel(*arguments: Tensor | int, **options: object) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(*arguments, **options)  # type: ignore[arg-type, return-value]


class FusedTreeAttention:
    """In depth-first order, each sequence adds one run of nodes, which attends to its own path.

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
            enable_gqa=True,
        )
        return output[None]
