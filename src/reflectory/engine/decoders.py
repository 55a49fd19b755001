"""Advancing a changing set of rows by one token at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from reflectory.engine.attention import SlotCache, TreeLayout
from reflectory.engine.model import LanguageModel
from reflectory.engine.prefix_tree import PrefixTree, Tokens, cut_by_tokens

PREFILL_TOKENS = 1024
FEW_ROWS = 192


class Decoder(Protocol):
    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        """Append rows, and return [new rows, vocabulary] logits for their first tokens."""

    def advance(self, tokens: list[int]) -> Tensor:
        """Feed each row a token, and return [rows, vocabulary] logits for the next."""

    def remove(self, row: int) -> None:
        """Drop a row. The last row takes its place."""


def remove_by_swap(rows: list[Any], index: int) -> None:
    rows[index] = rows[-1]
    rows.pop()


class SharedPrefixDecoder:
    def __init__(self, model: LanguageModel, slots: int) -> None:
        self.model = model
        self.cache = SlotCache(slots, model.device)
        self.lengths: list[int] = []

    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        self.cache.reserve(max(map(len, prompts)))
        last_hidden: dict[int, Tensor] = {}
        for chosen in cut_by_tokens(prompts, PREFILL_TOKENS):
            slots = [len(self.lengths) + index for index in chosen]
            hidden = self._prefill([prompts[index] for index in chosen], slots)
            last_hidden.update(zip(chosen, hidden, strict=True))
        self.lengths += map(len, prompts)
        return self.model.logits(torch.stack([last_hidden[i] for i in range(len(prompts))]))

    def _prefill(self, prompts: list[Tokens], slots: list[int]) -> Tensor:
        tree = PrefixTree(prompts)
        on_device = partial(torch.as_tensor, device=self.model.device)
        all_nodes = np.concatenate(tree.paths)
        nodes, positions = on_device(all_nodes), on_device(tree.positions[all_nodes])
        owners = on_device(np.repeat(slots, [len(prompt) for prompt in prompts]))

        def store(layer: nn.Module, key: Tensor, value: Tensor) -> None:
            self.cache.write(layer, owners, positions, key[:, :, nodes], value[:, :, nodes])

        layout = TreeLayout(tree, self.model.device, on_keys=store)
        hidden = self.model.run_trunk(tree.tokens, tree.positions, layout)
        return hidden[[int(path[-1]) for path in tree.paths]]

    def advance(self, tokens: list[int]) -> Tensor:
        self.cache.begin_step(self.lengths)
        hidden = self.model.run_trunk(tokens, self.lengths, self.cache)
        self.lengths = [length + 1 for length in self.lengths]
        return self.model.logits(hidden)

    def remove(self, row: int) -> None:
        if row != len(self.lengths) - 1:
            self.cache.move(len(self.lengths) - 1, row, self.lengths[-1])
        remove_by_swap(self.lengths, row)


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

    def remove(self, row: int) -> None:
        remove_by_swap(self.rows, row)

    def _feed(self, row: int, fresh: Tokens) -> Tensor:
        seen, cache = self.rows[row]
        seen += fresh
        # A model that hands back no cache reads its whole row again.
        ids = torch.tensor([seen if cache is None else fresh], device=self.model.device)
        options = {} if cache is None else {"cache": cache}
        output = self.model.network(input_ids=ids, use_cache=True, **options)
        self.rows[row] = seen, getattr(output, "cache", None)
        return self.model.real_tokens(output.logits[:, -1])


@contextmanager
def decoding(model: LanguageModel, slots: int) -> Iterator[Decoder]:
    linears = [
        module
        for module in model.network.modules()
        if type(module) is nn.Linear and model.device.type == "cpu"
    ]
    for linear in linears:
        linear.forward = partial(_linear_for_few_rows, linear)  # type: ignore[method-assign]
    try:
        with torch.no_grad():
            yield (
                SharedPrefixDecoder(model, slots) if model.shares_prefixes else PlainDecoder(model)
            )
    finally:
        for linear in linears:
            del linear.forward


def _linear_for_few_rows(linear: nn.Linear, input: Tensor) -> Tensor:
    # On a CPU, `x @ W.T` repacks W on every call, which outweighs the product for few rows.
    rows = input.reshape(-1, linear.in_features)
    if len(rows) > FEW_ROWS:
        return nn.functional.linear(input, linear.weight, linear.bias)
    output = (linear.weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
    return output if linear.bias is None else output.add_(linear.bias)
