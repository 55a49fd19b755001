"""Post-train language models from failed attempts, policy shifts and hindsight."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Problem",
    "ReflectoryError",
    "compare",
    "evaluate",
    "image",
    "load_problems",
    "measure_drift",
    "mine",
    "trace",
    "train",
]

if TYPE_CHECKING:
    from reflectory.api import (
        Problem,
        ReflectoryError,
        compare,
        evaluate,
        image,
        load_problems,
        measure_drift,
        mine,
        trace,
        train,
    )
else:

    def __getattr__(name: str) -> object:
        """These are imported on first use, so that the command line starts without torch."""
        if name not in __all__:
            raise AttributeError(f"reflectory has no '{name}'. Methods are in reflectory.api.")
        return getattr(import_module("reflectory.api"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
