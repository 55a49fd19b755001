"""Advancing a changing set of rows by one token at a time, on cached keys and values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from os.path import commonprefix
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from reflectory.engine.attention.prefix_tree import PrefixTree, cut_by_tokens
from reflectory.engine.generation.slot_cache import SlotCache
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens, has_images
from reflectory.engine.transfer import upload
from reflectory.engine.vision import rope_offset

PREFILL_TOKENS = 1024  # the most that one forward pass reads of prompts or observations
CUDA_PREFILL_TOKENS = 4096  # a GPU would finish fewer before the host has launched their kernels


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


def prefill_tokens(model: LanguageModel) -> int:
    return CUDA_PREFILL_TOKENS if model.device.type == "cuda" else PREFILL_TOKENS


def passes(tokens: Mapping[int, Tokens], model: LanguageModel) -> Iterator[dict[int, Tokens]]:
    """Rows to read together. They are alike in length, so that they pad little."""
    rows = sorted(tokens, key=lambda row: -len(tokens[row]))
    while rows:
        together = max(prefill_tokens(model) // len(tokens[rows[0]]), 1)
        yield {row: tokens[row] for row in rows[:together]}
        del rows[:together]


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
        # Each pass reads what all prompts share again, so long examples must not fill it.
        shared = len(commonprefix([prompt.ids for prompt in prompts]))  # noqa: RUF071
        for chosen in cut_by_tokens(prompts, max(prefill_tokens(self.model), 2 * shared)):
            slots = [len(self.lengths) + index for index in chosen]
            together = [prompts[index] for index in chosen]
            hidden = self._prefill(PrefixTree(together), together, slots)
            last_hidden.update(zip(chosen, hidden, strict=True))
        self.lengths += map(len, prompts)
        return self.model.logits(torch.stack([last_hidden[i] for i in range(len(prompts))]))

    def _prefill(self, tree: PrefixTree, prompts: list[ModelInput], slots: list[int]) -> Tensor:
        backend = self.model.attention_backend(tree, self.cache.storing(prompts, tree.paths, slots))
        hidden = self.model.run_trunk(tree.tokens, tree.positions, backend)
        return hidden[upload([int(path[-1]) for path in tree.paths], self.model.device)]

    def advance(self, tokens: list[int]) -> Tensor:
        logits = self._next_logits(tokens)
        self.lengths = [length + 1 for length in self.lengths]
        return logits

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        for together in passes(tokens, self.model):
            self._continue(together)

    def _continue(self, tokens: dict[int, Tokens]) -> None:
        starts, counts = [self.lengths[row] for row in tokens], [*map(len, tokens.values())]
        backend = self.cache.continuing([*tokens], starts, counts)
        self.model.run_trunk([*chain(*tokens.values())], backend.positions, backend)
        for row, count in zip(tokens, counts, strict=True):
            self.lengths[row] += count

    def _next_logits(self, tokens: list[int]) -> Tensor:
        inputs = upload([tokens, self.lengths], self.model.device)
        return self.model.logits(self._step(inputs, max(self.lengths) + 1))

    def _step(self, inputs: Tensor, span: int) -> Tensor:
        """[rows, hidden size]"""
        tokens, positions = inputs  # each [rows]
        self.cache.begin_step(positions, span)
        return self.model.run_trunk(tokens, positions, self.cache)

    def remove(self, row: int) -> None:
        self.cache.remove(row, len(self.lengths) - 1, self.lengths[-1])
        remove_by_swap(self.lengths, row)


class PlainDecoder:
    """Runs each row alone on the model's own cache: slow, and right for any architecture."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.rows: list[tuple[list[int], dict[str, Any]]] = []  # tokens so far, and their state

    def admit(self, prompts: Sequence[ModelInput]) -> Tensor:
        first = len(self.rows)
        self.rows += [([], {}) for _ in prompts]
        return torch.cat([self._feed(row, prompt.ids) for row, prompt in enumerate(prompts, first)])

    def advance(self, tokens: list[int]) -> Tensor:
        return torch.cat([self._feed(row, [token]) for row, token in enumerate(tokens)])

    def read(self, tokens: Mapping[int, Tokens]) -> None:
        for row, fresh in tokens.items():
            if has_images(fresh):  # they can change the positions of all that follows
                self.rows[row][1].clear()
                self._feed(row, fresh)
                continue
            for token in fresh:  # recurrent layers take only one at a time after their first call
                self._feed(row, [token])

    def remove(self, row: int) -> None:
        remove_by_swap(self.rows, row)

    def _feed(self, row: int, fresh: Tokens) -> Tensor:
        seen, state = self.rows[row]
        seen += fresh
        if (cache := state.get("cache")) is None:  # a model that gives none reads its row again
            given = self.model.padded([seen])
        else:
            given = {"input_ids": upload([fresh], self.model.device), "cache": cache}
        with self.model.autocast(), rope_offset(self.model.network, state):
            output = self.model.network(**given, use_cache=True)
        state["cache"] = getattr(output, "cache", None)
        return self.model.fit_to_vocabulary(output.logits[:, -1])
