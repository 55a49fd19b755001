"""Keys and values for decoding, and attention over them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from reflectory.engine.attention.prefix_tree import Indices, Tokens
from reflectory.engine.attention.tree_attention import OnKeys, additive_mask


class SlotCache:
    """Keys and values for decoding, one slot per live row. Live rows fill the first slots."""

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

    def storing(self, prompts: Sequence[Tokens], paths: list[Indices], slots: list[int]) -> OnKeys:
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


class GroupedCache(SlotCache):
    """Keeps each distinct prompt once, and only replies in the slots. For a CPU, without windows.

    Decoding is bound by reading keys, and this way a group reads those of its prompt once.
    """

    def __init__(self, slots: int, distinct_prompts: int, device: torch.device) -> None:
        super().__init__(slots, device)
        self.prompts = SlotCache(min(slots, distinct_prompts), device)
        # By slot: which of the prompts' own slots it continues, and that prompt.
        self.owners: list[tuple[int, tuple[int, ...]]] = []

    def storing(self, prompts: Sequence[Tokens], paths: list[Indices], slots: list[int]) -> OnKeys:
        held = {prompt: place for place, prompt in self.owners if prompt}
        free = iter(sorted({*range(self.prompts.slots)} - {*held.values()}))
        self.owners += [(0, ())] * (max(slots) + 1 - len(self.owners))
        given = dict(zip(map(tuple, prompts), paths, strict=True))
        held |= {prompt: next(free) for prompt in given if prompt not in held}
        for slot, prompt in zip(slots, map(tuple, prompts), strict=True):
            self.owners[slot] = held[prompt], prompt
        return self.prompts.storing([*given], [*given.values()], [held[prompt] for prompt in given])

    def remove(self, slot: int, last: int, length: int) -> None:
        super().remove(slot, last, length - len(self.owners[last][1]))
        self.owners[slot] = self.owners[last]
        self.owners.pop()

    def begin_step(self, positions: Tensor, length: int) -> None:
        seen: Counter[int] = Counter()
        rows = []  # each one's prompt, its turn among that prompt's rows, and the prompt's length
        for place, prompt in self.owners:
            rows.append((place, seen[place], len(prompt)))
            seen[place] += 1
        self._places, self._turns, lengths = torch.tensor(rows).T
        in_reply = positions - lengths
        super().begin_step(in_reply, int(in_reply.max()) + 1)
        # [prompts, most rows of one]: the row at each place. Gaps repeat row 0, and are not read.
        self._grid = torch.zeros(max(seen) + 1, max(seen.values()), dtype=torch.long)
        self._grid[self._places, self._turns] = self._rows
        ends = torch.ones(len(self._grid), dtype=torch.long).index_put_((self._places,), lengths)
        self._in_prompt = (torch.arange(int(ends.max())) < ends[:, None])[:, None, None]

    def _attend(
        self,
        layer: nn.Module,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        scale: float | None,
    ) -> Tensor:
        attend = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=scale)
        to_reply, reply_mass = attend(query, keys, values, attn_mask=mask)

        prompts, *_, length = self._in_prompt.shape
        keys, values = (stored[:prompts, :, :length] for stored in self.prompts.layers[layer])
        # [prompts, key heads, rows of one x heads per key head, head size]
        together = query[self._grid].transpose(1, 2).flatten(2, 3)
        found = attend(together, keys, values, attn_mask=additive_mask(self._in_prompt, query))
        to_prompt, prompt_mass = (
            part.unflatten(2, (self._grid.shape[1], -1))[self._places, :, self._turns]
            for part in found
        )
        # The masses are the logs of each part's softmax denominator.
        share = (prompt_mass - reply_mass).sigmoid()[..., None]
        return torch.lerp(to_reply, to_prompt, share.to(query.dtype))


class ContinuationAttention:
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
