"""The processes (ranks) that train one model together. All of this also works in one process.

Every process runs the same code on the same batch. Only the heavy work is divided: sampling,
scoring and gradients. So a method never needs to know how many processes there are.
"""

import atexit
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed
from torch import Tensor

from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError

Value = TypeVar("Value")

LOOPBACK = "127.0.0.1"
# The slowest process keeps the others waiting for as long as its rollouts take.
TIMEOUT = timedelta(hours=2)
# Plain `srun` has its own names for the variables that torchrun sets.
_SLURM_NAMES = {
    "RANK": "SLURM_PROCID",
    "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",
    "LOCAL_RANK": "SLURM_LOCALID",
}

_NO_COLLECTIVES = ContextVar("no_collectives", default=False)
_ALONE = ContextVar("alone", default=False)
_writer: int | None = None  # the rank that writes this one's files, if machines may share a disk


def init_process_group(output: Path | None = None) -> None:
    """Join the processes that torchrun or Slurm started together with this one, if there are any.

    Call it before loading a model, because it also chooses this process's GPU. Calling it again is
    harmless. Of the machines that see the same `output` folder, only the first will write files.
    """
    global _writer
    # Tasks of one `srun` may be unrelated jobs, so they join only if they were given an address.
    if "WORLD_SIZE" not in os.environ and {"MASTER_ADDR", *_SLURM_NAMES.values()} <= {*os.environ}:
        os.environ.update({name: os.environ[slurm] for name, slurm in _SLURM_NAMES.items()})
    if os.environ.get("WORLD_SIZE", "1") != "1" and not torch.distributed.is_initialized():
        _connect()
    _writer = _first_rank_that_sees(output) if output and world_size() > 1 else None


def _connect() -> None:
    from accelerate import PartialState

    env = os.environ
    if missing := {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} - {*env}:
        raise ReflectoryError(
            f"WORLD_SIZE is {env['WORLD_SIZE']}, but the environment lacks "
            f"{', '.join(sorted(missing))}. Start the processes with torchrun, or unset WORLD_SIZE."
        )
    is_local = env["MASTER_ADDR"] in (LOOPBACK, "localhost")
    if is_local or env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]:
        interface = "lo" if sys.platform == "linux" else "lo0"
        env.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # otherwise torchrun is the server
            env["MASTER_ADDR"] = LOOPBACK
            if env["RANK"] == "0":
                _server = serve_rendezvous(LOOPBACK, int(env["MASTER_PORT"]))
    on_cpu = env.get("REFLECTORY_DEVICE") == "cpu" or not torch.cuda.is_available()
    torch.distributed.init_process_group("gloo" if on_cpu else "nccl", timeout=TIMEOUT)
    atexit.register(_disconnect)
    PartialState(on_cpu)  # makes GPU number LOCAL_RANK this process's device


def _disconnect() -> None:
    # NCCL could wait for ever here if another process has failed. It is safe to leave it open.
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        torch.distributed.destroy_process_group()


def serve_rendezvous(host: str, port: int) -> Any:
    """Start the server at which processes meet, on that address alone. Port 0 picks a free one.

    Left to itself, torch would listen on every interface. While the result is referenced, torch
    uses this server whenever it is asked to serve the same port.
    """
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise ReflectoryError(f"Cannot listen on {host}:{port}: {error}") from error
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _first_rank_that_sees(folder: Path) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
    except OSError as error:
        raise ReflectoryError(f"Cannot write to {folder}: {error.strerror}.") from error
    with marker:
        visible = [(folder / name).exists() for name in all_gather_object(Path(marker.name).name)]
        torch.distributed.barrier()  # no marker is deleted until every rank has looked
    torch.distributed.barrier()
    return min(visible.index(True), rank() - local_rank())


def world_size() -> int:
    has_joined = torch.distributed.is_initialized() and not _ALONE.get()
    return torch.distributed.get_world_size() if has_joined else 1


def rank() -> int:
    return torch.distributed.get_rank() if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if world_size() > 1 else 0


def rank_range(count: int) -> range:
    """This process's consecutive part of `count` items. The parts are in order of rank."""
    return range(count * rank() // world_size(), count * (rank() + 1) // world_size())


@contextmanager
def alone() -> Iterator[None]:
    """Act as the only process. A second thread must, or its messages would mix with the first's."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


@contextmanager
def no_collectives() -> Iterator[None]:
    """Around work that processes do unequal amounts of, where waiting for the others would hang.

    Trying to is an error even in a single process, so that any test of a method finds it.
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
    values: list[Any] = [None] * world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if _has_others():
        torch.distributed.all_reduce(tensor)
    return tensor


def run_on_every_rank(work: Callable[[], Value]) -> list[Value]:
    """What `work` gives in each process. If it fails in one, it fails in all, so none hangs."""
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
    """Run `work` on files in one process per machine, or per disk if machines share the output.

    Every process waits for it, gets the result for its own disk, and fails if any `work` fails.
    """
    if world_size() == 1:
        return work()
    writer = rank() - local_rank() if _writer is None else _writer
    return run_on_every_rank(lambda: [work()] if rank() == writer else [])[writer][0]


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
        dealt = set(groups[rank() :: world_size()])
        is_own = [t.request.group in dealt for t in trajectories]
        self.rows = [row for row, own in enumerate(is_own) if own]
        lengths = torch.tensor([len(t.trained_positions) for t in trajectories])
        owned = torch.tensor(is_own).repeat_interleave(lengths).to(device)
        self.positions = owned.nonzero()[:, 0]
        # [the batch's positions]: where each one of ours is among `positions`
        self.places = owned.cumsum(0) - 1
        self._owned = owned

    def places_of(self, positions: Tensor | slice) -> Tensor:
        if world_size() > 1 and not self._owned[positions].all():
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
        return [all_reduce(whole) for whole in wholes]
