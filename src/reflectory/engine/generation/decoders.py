"""Advancing a changing set of rows by one token at a time, on cached keys and values."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from reflectory.engine.attention.backends import OnKeys, additive_mask
from reflectory.engine.attention.prefix_tree import Indices, PrefixTree, cut_by_tokens
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens

PREFILL_TOKENS = 1024  # the most that one forward pass reads of prompts or observations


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
        for chosen in cut_by_tokens(prompts, PREFILL_TOKENS):
            slots = [len(self.lengths) + index for index in chosen]
            together = [prompts[index] for index in chosen]
            hidden = self._prefill(PrefixTree(together), together, slots)
            last_hidden.update(zip(chosen, hidden, strict=True))
        self.lengths += map(len, prompts)
        return self.model.logits(torch.stack([last_hidden[i] for i in range(len(prompts))]))

    def _prefill(self, tree: PrefixTree, prompts: list[ModelInput], slots: list[int]) -> Tensor:
        backend = self.model.attention_backend(tree, self.cache.storing(prompts, tree.paths, slots))
        hidden = self.model.run_trunk(tree.tokens, tree.positions, backend)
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
        backend = ContinuationAttention(self.cache, [*tokens], starts, counts)
        self.model.run_trunk([*chain(*tokens.values())], backend.positions, backend)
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


class PlainDecoder:
    """Runs each row alone on the model's own cache: slow, and right for any architecture."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.rows: list[tuple[list[int], Any]] = []  # tokens so far, and the cache of them

    def admit(self, prompts: Sequence[ModelInput]) -> Tensor:
        first = len(self.rows)
        self.rows += [([], None) for _ in prompts]
        return torch.cat([self._feed(row, prompt.ids) for row, prompt in enumerate(prompts, first)])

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
        return self.model.fit_to_vocabulary(output.logits[:, -1])


class SlotCache:
    """Keys and values for decoding, one slot per live row. Live rows fill the first slots.

    It is also the attention backend of a decoding step.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        self.slots, self.device = slots, device
        self.capacity = 0
        # Per layer: keys and values, each [slots, key heads, capacity, head size]
        self.layers: dict[nn.Module, list[Tensor]] = {}
        self._positions = self._rows = torch.empty(0)
        self._length = 0
        self._masks: dict[int | None, Tensor] = {}

    def reserve(self, length: int) -> None:
        if length > self.capacity:
            extra = length + max(32, length // 4) - self.capacity
            self.capacity += extra
            for stored in self.layers.values():
                stored[:] = [nn.functional.pad(tensor, (0, 0, 0, extra)) for tensor in stored]

    def write(self, layer: nn.Module, slots: Tensor, positions: Tensor, *pair: Tensor) -> None:
        """Store keys and values, each [1, key heads, tokens, head size]."""
        if layer not in self.layers:
            self.layers[layer] = [
                new.new_zeros(self.slots, new.shape[1], self.capacity, new.shape[3]) for new in pair
            ]
        for stored, new in zip(self.layers[layer], pair, strict=True):
            stored[slots, :, positions] = new[0].transpose(0, 1)

    def storing(
        self, prompts: Sequence[ModelInput], paths: list[Indices], slots: list[int]
    ) -> OnKeys:
        """What puts these prompts in these slots, given their tree's keys and values."""
        lengths, on_device = list(map(len, prompts)), partial(torch.as_tensor, device=self.device)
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

    def begin_step(self, positions: Tensor, length: int) -> None:
        """Prepare to attend from one new token per row, at these positions below `length`."""
        self.reserve(length)
        self._positions, self._length = positions, length
        self._rows = torch.arange(len(positions), device=self.device)
        self._masks = {}

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        self.write(layer, self._rows, self._positions, key, value)
        if window not in self._masks:
            age = self._positions[:, None] - torch.arange(self._length, device=self.device)
            visible = (age >= 0) & (age < (window or self._length))
            self._masks[window] = additive_mask(visible, query)[:, None, None]
        _, heads, rows, head_size = query.shape
        keys, values = (stored[:rows, :, : self._length] for stored in self.layers[layer])
        # The heads that share a key head act as its queries, so keys are never copied per head.
        grouped = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, head_size)
        output = self._attend(layer, grouped, keys, values, self._masks[window], scale)
        return output.reshape(1, rows, heads, -1)

    def _attend(
        self,
        layer: nn.Module,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        scale: float | None,
    ) -> Tensor:
        return scaled_dot_product_attention(query, keys, values, mask, scale=scale)


class ContinuationAttention:
    """The attention backend for reading several tokens in each row, such as an observation.

    Each of these slots has `starts` tokens and gets `counts` more, given as one flat row.
    """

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
