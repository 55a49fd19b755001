"""Going on with smaller micro-batches when a GPU runs out of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.progress import note

Value = TypeVar("Value")

FEWEST_TOKENS = 128  # smaller micro-batches would save next to nothing
ADVICE = (
    "Lower `micro_batch_tokens`, `prompts_per_step` or `max_new_tokens`, or see the `compute` and "
    "`adapter` blocks for ways to save memory."
)
_FITTING: WeakKeyDictionary[LanguageModel, int] = WeakKeyDictionary()


def shrinking_to_fit(model: LanguageModel, tokens: int, work: Callable[[int], Value]) -> Value:
    """Run `work` on micro-batches of at most so many tokens, from its start again if one fails.

    The model keeps the size that fitted. `work` must not wait for other processes.
    """
    while True:
        tokens = min(tokens, _FITTING.get(model, tokens))
        try:
            return work(tokens)
        except torch.OutOfMemoryError:
            if tokens <= FEWEST_TOKENS:
                raise ReflectoryError(
                    f"The GPU has too little memory for {model.name}, even for one reply at a "
                    f"time. {ADVICE}"
                ) from None
        # Only here is the failed pass let go, since the error's traceback held its tensors.
        gc.collect()
        torch.cuda.empty_cache()
        _FITTING[model] = max(tokens // 2, FEWEST_TOKENS)
        note(f"Out of GPU memory: {model.name} goes on with {_FITTING[model]:,} tokens in a pass.")
