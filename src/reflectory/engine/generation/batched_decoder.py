"""Decoding many rows at once on the model's own attention and cache, as `generate` does.

Rows are padded on the left, so each one's tokens stay together at the end of the cache. Sliding
windows and recurrent states rely on that.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from reflectory.engine.generation.decoders import Decoder, PlainDecoder, passes, remove_by_swap
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens
from reflectory.engine.transfer import upload

# transformers' kinds of cache layer that hold nothing but what `_gathered_layer` moves
_KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}


def own_cache_decoder(model: LanguageModel) -> Decoder:
    """For a model that does not share prefixes."""
    return BatchedDecoder(model) if model.decodes_batched else PlainDecoder(model)


@dataclass
class _Batch:
    """Rows that share one of transformers' caches, which is as wide as the longest of them."""

    cache: Any
    lengths: list[int]


class BatchedDecoder:
    """Rows that come, go or read are only noted, and are gathered into one batch for each step."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.batches: list[_Batch] = []
        self.places: list[int] = []  # each row's, counting through all the batches

    def admit(self, prompts: Sequence[ModelInput]) -> Tensor:
        distinct = list(dict.fromkeys(prompts))
        places: dict[ModelInput, int] = {}
        logits: dict[ModelInput, Tensor] = {}
        for chosen in passes(dict(enumerate(prompt.ids for prompt in distinct)), self.model):
            batch, together = _Batch(None, [0] * len(chosen)), [distinct[n] for n in chosen]
            hidden = self._feed(batch, list(chosen.values()))
            logits.update(zip(together, self.model.logits(hidden), strict=True))
            places.update(zip(together, self._add(batch), strict=True))
        self.places += [places[prompt] for prompt in prompts]
        return torch.stack([logits[prompt] for prompt in prompts])

    def advance(self, tokens: list[int]) -> Tensor:
        in_order = list(range(len(tokens)))
        sizes = [len(batch.lengths) for batch in self.batches]
        if sizes != [len(tokens)] or self.places != in_order:
            self.batches, self.places = [self._gathered(self.batches, self.places)], in_order
        return self.model.logits(self._feed(self.batches[0], [[token] for token in tokens]))

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        # Padding must not come between a row's tokens. So all read as many as the shortest has,
        # and then the others go on without it.
        for chosen in passes(tokens, self.model):
            rows, done = list(chosen), 0  # the longest first
            batch = self._gathered(self.batches, [self.places[row] for row in rows])
            while rows:
                end = len(chosen[rows[-1]])
                self._feed(batch, [chosen[row][done:end] for row in rows])
                left, finished = sum(len(chosen[row]) > end for row in rows), batch
                if left:
                    finished = self._gathered([batch], range(left, len(rows)))
                    batch = self._gathered([batch], range(left))
                for row, place in zip(rows[left:], self._add(finished), strict=True):
                    self.places[row] = place
                rows, done = rows[:left], end

    def remove(self, row: int) -> None:
        remove_by_swap(self.places, row)
        if not self.places:
            self.batches = []

    def _add(self, batch: _Batch) -> range:
        """The places of its rows."""
        first = sum(len(earlier.lengths) for earlier in self.batches)
        self.batches.append(batch)
        return range(first, first + len(batch.lengths))

    def _feed(self, batch: _Batch, tokens: Sequence[Tokens]) -> Tensor:
        """[rows, hidden size] at each row's last token. Only a first feed may be ragged."""
        device, count = self.model.device, max(map(len, tokens))
        batch.lengths = [had + len(new) for had, new in zip(batch.lengths, tokens, strict=True)]
        ids = upload([[new[0]] * (count - len(new)) + list(new) for new in tokens], device)
        # [rows, width], negative on padding
        back = torch.arange(-max(batch.lengths), 0, device=device)
        positions = upload(batch.lengths, device)[:, None] + back
        with self.model.autocast():
            output = self.model.body()(
                input_ids=ids,
                attention_mask=(positions >= 0).long(),
                position_ids=positions[:, -count:].clamp(min=0),
                cache=batch.cache,
                use_cache=True,
            )
        batch.cache = output.cache
        hidden: Tensor = output[0][:, -1]
        return hidden

    def _gathered(self, batches: list[_Batch], places: Sequence[int]) -> _Batch:
        """A new batch of the rows at these places."""
        owners = [(n, row) for n, batch in enumerate(batches) for row in range(len(batch.lengths))]
        wanted = [owners[place] for place in places]
        lengths = [batches[n].lengths[row] for n, row in wanted]
        moves = {}  # by batch: which of its rows go to which new ones
        for source in {n for n, _ in wanted}:
            pairs = [(row, goal) for goal, (n, row) in enumerate(wanted) if n == source]
            moves[source] = upload(pairs, self.model.device).T
        caches = [batches[source].cache for source in moves]
        if (kind := type(caches[0]).__name__) != "DynamicCache":
            raise NotImplementedError(f"its cache is a {kind}")
        cache = copy.copy(caches[0])
        cache.layers = [
            _gathered_layer(layers, list(moves.values()), lengths)
            for layers in zip(*(one.layers for one in caches), strict=True)
        ]
        return _Batch(cache, lengths)


def _gathered_layer(layers: Sequence[Any], moves: list[Tensor], lengths: list[int]) -> Any:
    """One layer of several caches. Each has a [2, its rows that are taken] of origins and goals."""
    if (kind := type(layers[0]).__name__) not in _KNOWN_LAYERS:
        raise NotImplementedError(f"its cache has a {kind}")

    def gathered(parts: list[Any], tokens: int | None = None) -> Tensor | None:
        """With `tokens`, each part is [rows, heads, tokens, head size] and keeps its last ones."""
        if parts[0] is None:
            return None
        whole = None
        for part, (origins, goals) in zip(parts, moves, strict=True):
            taken = part.index_select(0, origins)
            if tokens is not None and tokens != taken.shape[2]:
                taken = nn.functional.pad(taken, (0, 0, tokens - taken.shape[2], 0))
            if len(parts) == 1:
                return taken  # type: ignore[no-any-return]
            whole = taken.new_empty(len(lengths), *taken.shape[1:]) if whole is None else whole
            whole.index_copy_(0, goals, taken.to(whole.dtype))
        return whole

    layer, width = copy.copy(layers[0]), max(lengths)
    vars(layer).update({name: dict(v) for name, v in vars(layer).items() if isinstance(v, dict)})
    if getattr(layer, "keys", None) is not None:
        kept = min(width, layer.sliding_window - 1) if layer.is_sliding else width
        layer.keys = gathered([one.keys for one in layers], kept)
        layer.values = gathered([one.values for one in layers], kept)
    for name in ("conv_states", "recurrent_states"):
        for state in getattr(layer, name, ()):
            getattr(layer, name)[state] = gathered([getattr(one, name)[state] for one in layers])
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = width
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, width)
    return layer
