"""Generating with fewer rows at once when memory runs out."""

import gc
from collections.abc import Callable

import torch

from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.progress import note


def within_memory(
    model: LanguageModel, rows: int, longest: int, decode: Callable[[int], None]
) -> None:
    """Call `decode` with how many rows it may hold, and with half as many whenever that fails.

    A row has up to `longest` tokens. The model remembers what fitted as a number of tokens, so
    that a later call with shorter rows is not held back.
    """
    if model.most_decoding_tokens:
        rows = min(rows, max(model.most_decoding_tokens // longest, 1))
    planned = rows
    while True:
        try:
            decode(rows)
            break
        except torch.OutOfMemoryError as error:
            if rows == 1:
                raise ReflectoryError(
                    f"{model.name} ran out of memory while generating a single reply, of up to "
                    f"{longest:,} tokens with its prompt. Lower `max_new_tokens`, or use a smaller "
                    "model or a GPU with more free memory."
                ) from error
        note(
            f"{model.name} ran out of memory while generating {rows} replies at once, and goes on "
            f"with {rows // 2}. A lower `batch_rows` would avoid the failed try."
        )
        rows //= 2
        gc.collect()  # the failed try's frames refer to each other, and to its cache
    if rows < planned:
        model.most_decoding_tokens = rows * longest
