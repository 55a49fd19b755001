"""Finding the texts that best match a query."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Index:
    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s

        self._model: Any = None
        if any(words := _words(texts)):
            self._model = bm25s.BM25()
            self._model.index(words, show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """Their places, best first. Each shares a word with the query."""
        if self._model is None or not (words := _words([query])[0]):
            return []
        scores = self._model.get_scores(words)
        return [int(n) for n in np.argsort(-scores, kind="stable")[:count] if scores[n] > 0]


def _words(texts: Sequence[str]) -> list[list[str]]:
    import bm25s

    found: list[list[str]] = bm25s.tokenize(list(texts), return_ids=False, show_progress=False)
    return found
