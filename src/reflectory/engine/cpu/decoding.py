"""Decoding faster on a CPU, where the time goes on reading weights and keys from memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from reflectory.engine.attention.backends import AttentionOptions, OnKeys, additive_mask
from reflectory.engine.attention.prefix_tree import Indices, PrefixTree
from reflectory.engine.cpu.products import packed_weights
from reflectory.engine.cpu.training import ActivationCache
from reflectory.engine.generation.batched_decoder import own_cache_decoder
from reflectory.engine.generation.decoders import Decoder, SharedPrefixDecoder
from reflectory.engine.generation.slot_cache import SlotCache
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens

CACHED_TURNS = 8  # what an average episode takes beyond so many full turns is computed again
GROUPED_FROM = 1500  # repeated tokens in a batch; below it, attending twice costs what it saves


@contextmanager
def cpu_decoding(
    model: LanguageModel,
    prompts: Sequence[ModelInput],
    slots: int,
    new_tokens: int,
    activation_cache: ActivationCache | None,
    room: int | None,
) -> Iterator[Decoder]:
    """The arguments are those of `sampler.decoding`."""
    kv_cache = SlotCache(slots, model.device) if room else _cache_for(model, prompts, slots)
    # Inference mode saves a twentieth of each step, which is many small operations.
    with torch.inference_mode(), packed_weights(model.network, model.dtype):
        if not model.shares_prefixes:
            yield own_cache_decoder(model)
        elif activation_cache:
            usual = min(room or new_tokens, CACHED_TURNS * new_tokens)
            read = sum(map(len, set(prompts))) + len(prompts) * usual
            # A group whose rows are admitted at different times has its prompt read again.
            with activation_cache.recording(read if len(prompts) <= slots else read + read // 2):
                yield ActivationCachingDecoder(model, kv_cache, activation_cache)
        else:
            yield SharedPrefixDecoder(model, kv_cache)


def _cache_for(model: LanguageModel, prompts: Sequence[ModelInput], slots: int) -> SlotCache:
    distinct = set(prompts)
    repeated = (sum(map(len, prompts)) - sum(map(len, distinct))) * slots / len(prompts)
    worth_it = len(prompts) >= 4 * len(distinct) and repeated >= GROUPED_FROM
    if worth_it and model.windows == {None} and model.has_plain_attention:
        return GroupedCache(slots, len(distinct), model.device)
    return SlotCache(slots, model.device)


class GroupedCache(SlotCache):
    """Keeps each distinct prompt once, and only replies in the slots. It has no sliding windows.

    Decoding is bound by reading keys, and this way a group reads those of its prompt once.
    """

    def __init__(self, slots: int, distinct_prompts: int, device: torch.device) -> None:
        super().__init__(slots, device)
        self.prompts = SlotCache(min(slots, distinct_prompts), device)
        # By slot: which of the prompts' own slots it continues, and that prompt.
        self.owners: list[tuple[int, ModelInput]] = []

    def storing(
        self, prompts: Sequence[ModelInput], paths: list[Indices], slots: list[int]
    ) -> OnKeys:
        held = {prompt: place for place, prompt in self.owners if prompt}
        free = iter(sorted({*range(self.prompts.slots)} - {*held.values()}))
        self.owners += [(0, ModelInput(()))] * (max(slots) + 1 - len(self.owners))
        given = dict(zip(prompts, paths, strict=True))
        held |= {prompt: next(free) for prompt in given if prompt not in held}
        for slot, prompt in zip(slots, prompts, strict=True):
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
        options: AttentionOptions,
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        attend = partial(kernel, scale=options.scale)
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


class ActivationCachingDecoder(SharedPrefixDecoder):
    """Notes where in the activation cache each row's tokens are, for the update to look them up."""

    def __init__(
        self, model: LanguageModel, cache: SlotCache, activation_cache: ActivationCache
    ) -> None:
        super().__init__(model, cache)
        self.activation_cache = activation_cache
        # By slot: each token, and its place in the activation cache.
        self.places: dict[int, list[tuple[int, int]]] = {}

    def _prefill(self, tree: PrefixTree, prompts: list[ModelInput], slots: list[int]) -> Tensor:
        places = self.activation_cache.next_rows(len(tree.tokens))
        for slot, prompt, path in zip(slots, prompts, tree.paths, strict=True):
            self.places[slot] = list(zip(prompt.ids, places[path], strict=True))
        return super()._prefill(tree, prompts, slots)

    def _continue(self, tokens: dict[int, Tokens]) -> None:
        places = iter(self.activation_cache.next_rows(sum(map(len, tokens.values()))))
        for slot, fresh in tokens.items():
            self.places[slot] += zip(fresh, places, strict=False)
        super()._continue(tokens)

    def _next_logits(self, tokens: list[int]) -> Tensor:
        for slot, place in enumerate(self.activation_cache.next_rows(len(tokens))):
            self.places[slot].append((tokens[slot], place))
        return super()._next_logits(tokens)

    def remove(self, row: int) -> None:
        key, places = zip(*self.places[row], strict=True)
        self.activation_cache.rows_of[key] = places
        self.places[row] = self.places[len(self.lengths) - 1]
        super().remove(row)
