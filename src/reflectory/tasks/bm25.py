"""Finding the texts that best match a query."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np


class Index:
    def __init__(self, texts: Sequence[str]) -> None:
        self._model: Any = None
        if any(words := _words(texts)):
            self._model = _bm25s().BM25()
            self._model.index(words, show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """Their places, best first. Each shares a word with the query."""
        if self._model is None or not (words := _words([query])[0]):
            return []
        scores = self._model.get_scores(words)
        return [int(n) for n in np.argsort(-scores, kind="stable")[:count] if scores[n] > 0]


def _words(texts: Sequence[str]) -> list[list[str]]:
    found: list[list[str]] = _bm25s().tokenize(list(texts), return_ids=False, show_progress=False)
    return found


@cache
def _bm25s() -> Any:
    """On import it starts JAX if it finds it, which then takes three quarters of a GPU's memory."""
    modules: dict[str, Any] = sys.modules
    hidden = {name: modules.get(name) for name in ("jax", "jax.lax")}
    modules.update(dict.fromkeys(hidden))  # None makes an import fail
    try:
        return import_module("bm25s")
    finally:
        for name, module in hidden.items():
            modules.pop(name, None)
            if module:
                modules[name] = module
