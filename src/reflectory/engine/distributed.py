"""The processes that train one model together. Alone, a process is a team of one.

Every process runs the same code on the same batch. Only the heavy work is divided: sampling,
scoring and gradients. So a method never needs to know how many processes there are.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError

Value = TypeVar("Value")

_NO_COLLECTIVES = ContextVar("apart", default=False)


def world_size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def rank() -> int:
    return torch.distributed.get_rank() if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if world_size() > 1 else 0


def rank_range(count: int) -> range:
    """This process's run of `count` items. The runs follow each other in order of rank."""
    return range(count * rank() // world_size(), count * (rank() + 1) // world_size())


@contextmanager
def no_collectives() -> Iterator[None]:
    """Around work that processes do unequal amounts of, where waiting for the others would hang.

    Trying to is an error even for a team of one, so that any test of a method finds it.
    """
    token = _NO_COLLECTIVES.set(True)
    try:
        yield
    finally:
        _NO_COLLECTIVES.reset(token)


def _has_others() -> bool:
    assert not _NO_COLLECTIVES.get(), (
        "read whole-batch scores when the term is bound, not in its loss"
    )
    return world_size() > 1


def all_gather_object(value: Value) -> list[Value]:
    """Every process's value, in order of rank."""
    if not _has_others():
        return [value]
    from accelerate.utils import gather_object

    return list(gather_object([value]))


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if _has_others():
        torch.distributed.all_reduce(tensor)
    return tensor


def run_on_every_rank(work: Callable[[], Value]) -> list[Value]:
    """What `work` gives in each process. If it fails in one it fails in all, and none waits on."""
    if world_size() == 1:
        return all_gather_object(work())
    results, failures = [], []
    try:
        results.append(work())
    except ReflectoryError as error:
        failures.append(str(error))
    outcomes = all_gather_object((results, failures))
    for _, failed in outcomes:
        if failed:
            raise ReflectoryError(failed[0])
    return [found[0] for found, _ in outcomes]


def once_per_machine(work: Callable[[], Value]) -> Value:
    """For work on files. All wait for it, get their machine's result, and fail if any does."""
    if world_size() == 1:
        return work()
    results = run_on_every_rank(lambda: [] if local_rank() else [work()])
    return results[rank() - local_rank()][0]


# Positions x vocabulary entries that exist at once for one view: 64 MB or 512 MB in float32.
CHUNK_ENTRIES = 2**24
GPU_CHUNK_ENTRIES = 2**27


def chunks(positions: Tensor, vocabulary: int) -> Iterator[slice]:
    """At least one, so that a process with no positions still learns its results' shapes."""
    size = max((GPU_CHUNK_ENTRIES if positions.is_cuda else CHUNK_ENTRIES) // vocabulary, 1)
    return (slice(start, start + size) for start in range(0, max(len(positions), 1), size))


class RankShard:
    """This process's part of a batch. Groups are dealt out whole, to keep their prefix shared."""

    def __init__(self, trajectories: Sequence[Trajectory], device: torch.device) -> None:
        groups = list(dict.fromkeys(t.request.group for t in trajectories))
        dealt = set(groups[distributed.rank() :: distributed.world_size()])
        is_own = [t.request.group in dealt for t in trajectories]
        self.rows = [row for row, own in enumerate(is_own) if own]
        lengths = torch.tensor([len(t.trained_positions) for t in trajectories])
        owned = torch.tensor(is_own).repeat_interleave(lengths).to(device)
        self.positions = owned.nonzero()[:, 0]
        # [the batch's positions]: where each one of ours is among `positions`
        self.places = owned.cumsum(0) - 1
        self._owned = owned

    def places_of(self, positions: Tensor | slice) -> Tensor:
        if distributed.world_size() > 1 and not self._owned[positions].all():
            raise ReflectoryError(
                "With several processes, each holds only its share of a batch's distributions. "
                "Read them inside a term's loss, or through `batch.share.map`."
            )
        return self.places[positions]

    def map(self, compute: Callable[[Tensor], Sequence[Tensor]], vocabulary: int) -> list[Tensor]:
        """Tensors of [the batch's positions, ...], from `compute` on each process's chunks."""
        wholes: list[Tensor] = []
        for chunk in chunks(self.positions, vocabulary):
            pieces = compute(at := self.positions[chunk])
            wholes = wholes or [p.new_zeros(len(self.places), *p.shape[1:]) for p in pieces]
            for whole, piece in zip(wholes, pieces, strict=True):
                whole[at] = piece
        return [distributed.all_reduce(whole) for whole in wholes]
