"""Reusing the sampler's work in training.

Until the weights change, training's forward pass would repeat every matrix product that sampling
has just made. So their results are kept, and only the cheap operations between them run again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.linears import plain_linears, replacing_forwards
from reflectory.engine.prefix_tree import Indices, PrefixTree, Tokens

MAX_BYTES = 3 * 2**30  # tokens beyond it are computed again
NOT_KEPT = -1


class Tape:
    """The outputs of a trunk's linear layers, one row for each token that it has read."""

    def __init__(self, trunk: nn.Module) -> None:
        self.linears = plain_linears(trunk)
        self.room = MAX_BYTES // max(4 * sum(linear.out_features for linear in self.linears), 1)
        self.outputs: dict[nn.Linear, list[Tensor]] = defaultdict(list)
        self.rows_of: dict[tuple[int, ...], Sequence[int]] = {}  # for each finished sequence
        self.length = self._expected = 0

    def next_rows(self, tokens: int) -> Indices:
        """Announce a forward pass over this many tokens, and say where each will be kept."""
        self._expected = tokens if self.length + tokens <= self.room else 0
        self.length += self._expected
        return np.arange(-tokens, 0) + self.length if self._expected else np.full(tokens, NOT_KEPT)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def record(linear: nn.Linear, compute: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
            output = compute(input)
            if output.shape[:-1] == (1, self._expected):  # not an expert's share of the tokens
                self.outputs[linear].append(output[0].clone())
            return output

        with replacing_forwards({m: partial(record, m, m.forward) for m in self.linears}):
            yield

    @contextmanager
    def replaying(self, sequences: Sequence[Tokens], tree: PrefixTree) -> Iterator[None]:
        """Around a forward pass over the tree of these sequences."""
        rows = np.full(len(tree.tokens), NOT_KEPT)
        for tokens, path in zip(sequences, tree.paths, strict=True):
            rows[path] = np.maximum(rows[path], self.rows_of.get(tuple(tokens), NOT_KEPT))
        places = torch.from_numpy(rows.clip(0)), torch.from_numpy(np.flatnonzero(rows == NOT_KEPT))
        # A layer that did not run exactly once per token has no row for each.
        usable = [m for m, kept in self.outputs.items() if sum(map(len, kept)) == self.length]
        usable = usable if (rows != NOT_KEPT).any() else []
        with replacing_forwards({m: partial(self._replay, m, *places) for m in usable}):
            yield

    def _replay(self, linear: nn.Linear, rows: Tensor, missing: Tensor, input: Tensor) -> Tensor:
        kept = self.outputs[linear]
        if len(kept) > 1:
            kept[:] = [torch.cat(kept)]

        def look_up() -> Tensor:
            output = kept[0][None].index_select(1, rows)
            if len(missing):
                output[:, missing] = nn.functional.linear(
                    input[:, missing], linear.weight, linear.bias
                )
            return output

        output: Tensor = _KnownProduct.apply(input, linear.weight, linear.bias, look_up)
        return output


class _KnownProduct(torch.autograd.Function):
    """A linear layer's usual backward pass, for an output that was looked up."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        look_up: Callable[[], Tensor],
    ) -> Tensor:
        context.save_for_backward(input if weight.requires_grad else None, weight)
        return look_up()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors  # input and gradient are [1, tokens, width]
        for_input, for_weight, for_bias, _ = context.needs_input_grad
        return (
            gradient @ weight if for_input else None,
            gradient[0].T @ input[0] if for_weight else None,
            gradient[0].sum(0) if for_bias else None,
            None,
        )
