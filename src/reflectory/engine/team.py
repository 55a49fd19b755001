"""The processes that train one model together. Alone, a process is a team of one.

Every process runs the same code on the same batch. Only the heavy work is divided: sampling,
scoring and gradients. So a method never needs to know how many processes there are.
"""

import os
from collections.abc import Callable
from typing import TypeVar

import torch.distributed
from torch import Tensor

from reflectory.errors import ReflectoryError

Value = TypeVar("Value")


def size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def rank() -> int:
    return torch.distributed.get_rank() if size() > 1 else 0


def rank_on_machine() -> int:
    return int(os.environ["LOCAL_RANK"]) if size() > 1 else 0


def own_range(count: int) -> range:
    """This process's run of `count` items. The runs follow each other in order of rank."""
    return range(count * rank() // size(), count * (rank() + 1) // size())


def gather(value: Value) -> list[Value]:
    """Every process's value, in order of rank."""
    if size() == 1:
        return [value]
    from accelerate.utils import gather_object

    return list(gather_object([value]))


def add_up(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if size() > 1:
        torch.distributed.all_reduce(tensor)
    return tensor


def once_per_machine(work: Callable[[], Value]) -> Value:
    """For work on files. All wait for it, get their machine's result, and fail if any does."""
    if size() == 1:
        return work()
    results, failures = [], []
    try:
        results += [] if rank_on_machine() else [work()]
    except ReflectoryError as error:
        failures.append(error)
    outcomes = gather((results, failures))
    for _, failed in outcomes:
        if failed:
            raise failed[0]
    return outcomes[rank() - rank_on_machine()][0][0]
