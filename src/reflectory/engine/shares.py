"""Working through a batch's positions in chunks, and across processes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from reflectory.engine import team
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError

# Positions x vocabulary entries that exist at once for one view: 64 MB or 512 MB in float32.
CHUNK_ENTRIES = 2**24
GPU_CHUNK_ENTRIES = 2**27


def chunks(positions: Tensor, vocabulary: int) -> Iterator[slice]:
    """At least one, so that a process with no positions still learns its results' shapes."""
    size = max((GPU_CHUNK_ENTRIES if positions.is_cuda else CHUNK_ENTRIES) // vocabulary, 1)
    return (slice(start, start + size) for start in range(0, max(len(positions), 1), size))


class Share:
    """This process's part of a batch. Groups are dealt out whole, to keep their prefix shared."""

    def __init__(self, trajectories: Sequence[Trajectory], device: torch.device) -> None:
        groups = list(dict.fromkeys(t.request.group for t in trajectories))
        dealt = set(groups[team.rank() :: team.size()])
        is_own = [t.request.group in dealt for t in trajectories]
        self.rows = [row for row, own in enumerate(is_own) if own]
        lengths = torch.tensor([len(t.trained_positions) for t in trajectories])
        owned = torch.tensor(is_own).repeat_interleave(lengths).to(device)
        self.positions = owned.nonzero()[:, 0]
        # [the batch's positions]: where each one of ours is among `positions`
        self.places = owned.cumsum(0) - 1
        self._owned = owned

    def places_of(self, positions: Tensor | slice) -> Tensor:
        if team.size() > 1 and not self._owned[positions].all():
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
        return [team.add_up(whole) for whole in wholes]
