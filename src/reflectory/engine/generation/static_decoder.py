"""Decoding on CUDA, where launching a step's kernels one by one takes longer than running them.

So a step is padded to one of a few shapes, and each shape is recorded as a CUDA graph.
"""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from reflectory.engine.generation.cuda_graphs import GraphRecorder, NotRecordable, recorder_for
from reflectory.engine.generation.decoders import Decoder, SharedPrefixDecoder
from reflectory.engine.generation.flash_cache import FlashSlotCache
from reflectory.engine.generation.slot_cache import SlotCache
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import Tokens
from reflectory.engine.transfer import upload
from reflectory.progress import note

CAPACITY_UNIT = 128  # tokens. Calls whose prompts differ a little can then share their graphs.
SHORTEST_MASKED_SPAN = 256  # of the cache that a step reads through a mask
SHORTEST_FLASH_SPAN = 4096  # there, a span only tells the kernel how to divide its work
STEPS_BEFORE_SHRINKING = 32  # a smaller shape must be recorded, which a few steps do not repay

# By network and precision: each layer's key heads, head size and type, for keys and for values.
_Layout = dict[nn.Module, list[tuple[int, int, torch.dtype]]]
_layouts = weakref.WeakKeyDictionary[nn.Module, dict[torch.dtype, _Layout]]()


@contextmanager
def cuda_decoding(model: LanguageModel, slots: int, longest: int) -> Iterator[Decoder]:
    kind = FlashSlotCache if model.decodes_unpadded else SlotCache
    cache = kind(slots, model.device, capacity=longest + -longest % CAPACITY_UNIT)
    layout = _layouts.setdefault(model.network, {}).setdefault(model.dtype, {})
    # Allocated before any activations, the cache tends to land where it was in the last call.
    cache.layers = {layer: [cache.zeros(*part) for part in pair] for layer, pair in layout.items()}
    with torch.cuda.device(model.device):
        yield StaticDecoder(model, cache, recorder_for(model.device))
    for layer, pair in cache.layers.items():
        layout[layer] = [(part.shape[1], part.shape[3], part.dtype) for part in pair]


class StaticDecoder(SharedPrefixDecoder):
    """Without a recorder, it runs the same padded steps kernel by kernel."""

    def __init__(
        self, model: LanguageModel, cache: SlotCache, recorder: GraphRecorder | None = None
    ) -> None:
        super().__init__(model, cache)
        self.recorder = recorder
        self.rows = self.steps_too_large = 0
        self.fingerprints: dict[int, Hashable] = {}  # by capacity, since a cache moves if it grows

    def _continue(self, tokens: dict[int, Tokens]) -> None:
        super()._continue(dict(sorted(tokens.items())))

    def _next_logits(self, tokens: list[int]) -> Tensor:
        length, is_flash = max(self.lengths) + 1, isinstance(self.cache, FlashSlotCache)
        self.cache.reserve(length)
        shortest = SHORTEST_FLASH_SPAN if is_flash else SHORTEST_MASKED_SPAN
        span = min(rounded_up(max(length, shortest)), self.cache.capacity)
        # Padding rows write into free slots, which the next prompt to come there overwrites.
        padding = [0] * (self._padded_rows(len(tokens)) - len(tokens))
        inputs = upload([tokens + padding, self.lengths + padding], self.model.device)
        return self.model.logits(self._replayed_step(inputs, span)[: len(tokens)])

    def _padded_rows(self, live: int) -> int:
        """It ignores which graphs exist, so that not even rounding depends on earlier calls."""
        wanted = min(rounded_up(live), self.cache.slots)
        self.steps_too_large = self.steps_too_large + 1 if wanted < self.rows else 0
        if wanted > self.rows or self.steps_too_large > STEPS_BEFORE_SHRINKING:
            self.rows, self.steps_too_large = wanted, 0
        return self.rows

    def _replayed_step(self, inputs: Tensor, span: int) -> Tensor:
        model, capacity = self.model, self.cache.capacity
        if self.recorder and model.can_use_cuda_graphs:
            if capacity not in self.fingerprints:
                self.fingerprints[capacity] = _fingerprint(model, self.cache)
            key = self.fingerprints[capacity], self.rows, span
            try:
                return self.recorder.run(key, partial(self._step, span=span), inputs)
            except NotRecordable as cause:
                note(f"{model.name} decodes without CUDA graphs, and so more slowly: {cause}.")
                model.can_use_cuda_graphs = False
        return self._step(inputs, span)


def rounded_up(number: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (number - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= number else power


def _fingerprint(model: LanguageModel, cache: SlotCache) -> Hashable:
    """All that a step's kernels depend on, besides its shape.

    A graph holds addresses, and not the memory at them. The cache and the cast weights are made
    anew for each call of `generate`, and are free during the update. An earlier call's graph is
    replayed only if each of them is at the same address again, and it then reads their new values.
    """
    network = model.network
    tensors = [*network.parameters(), *network.buffers()]
    tensors += (part for pair in cache.layers.values() for part in pair)
    hooks = []
    for module in network.modules():
        given = getattr(module.forward, "keywords", {})  # as `cast_linear` gives its weight
        tensors += (value for value in given.values() if isinstance(value, Tensor))
        hooks += [*module._forward_pre_hooks, *module._forward_hooks]
    places = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
    # As text, which is hashed once and not at every step.
    return weakref.ref(network), repr((model.dtype, type(cache), hooks, places))
