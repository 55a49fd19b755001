"""Telling glibc how to treat large tensors. On other systems this does nothing."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_keeping: list[Any] = []  # glibc, once it has been told to keep freed memory


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel only to fault it in again.

    Torch is also told to ask for huge pages, which it heeds if it has made no tensor yet.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_THRESHOLD, 2**30)
        _keeping[:] = [libc]


@contextmanager
def allocating_apart(give_back: bool) -> Iterator[None]:
    """For a model's worth of buffers that are made again and again.

    They get memory of their own. If it were kept, small tensors would settle in it, and each new
    set would need more. With `give_back`, what was kept so far is returned to the kernel first.
    """
    for libc in _keeping:
        libc.mallopt(_MMAP_THRESHOLD, 2**20)
        if give_back:
            libc.malloc_trim(0)
    try:
        yield
    finally:
        if _keeping:
            keep_freed_memory()
