"""Running one stage as several processes, on one machine or more.

The process that DVC started leads its machine, and starts helpers that run the same script.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import IO

import torch

from reflectory.engine import distributed
from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.training.settings import Compute
from reflectory.workspace import layout

# The slowest process keeps the others waiting for as long as its rollouts take.
PATIENCE = timedelta(hours=2)
SECONDS_TO_NOTICE_A_LOSS = 30

Helpers = dict["subprocess.Popen[bytes]", IO[bytes]]  # with the file of each one's output


@contextmanager
def distributed_run(compute: Compute, fingerprint: str) -> Iterator[None]:
    if (needed := compute.gpus) > 1 and 0 < torch.cuda.device_count() < needed:
        raise ReflectoryError(
            f"compute needs {needed} GPUs; {torch.cuda.device_count()} are visible."
        )
    if compute.processes * compute.machines == 1:
        yield
        return
    with ExitStack() as stack:
        machine, host, port = _meeting_place(compute)
        place = int(os.environ.get(layout.HELPER, 0))
        listener = None if machine or place else _listen(host, port)
        port = listener.getsockname()[1] if listener else port
        helpers = {} if place else stack.enter_context(_helpers(compute, f"{host}:{port}"))
        try:
            _join(compute, machine, place, host, port, listener)
            if len(set(distributed.all_gather_object(fingerprint))) > 1:
                raise ReflectoryError("The machines' params, code or inputs differ.")
            yield
        except RuntimeError as error:
            if "gloo" not in str(error) and not isinstance(error, torch.distributed.DistError):
                raise
            raise ReflectoryError(_describe_loss(helpers)) from error
        torch.distributed.destroy_process_group()


def _meeting_place(compute: Compute) -> tuple[int, str, int]:
    """This machine's number, and the address of the first."""
    if compute.machines == 1 and layout.HELPER not in os.environ:
        return 0, "127.0.0.1", 0
    with suppress(KeyError, ValueError):
        machine = int(os.environ[layout.MACHINE]) if compute.machines > 1 else 0
        host, port = os.environ[layout.LEADER].rsplit(":", 1)
        if 0 <= machine < compute.machines:
            return machine, host, int(port)
    raise ReflectoryError(
        f"This stage runs on {compute.machines} machines. On each, set {layout.MACHINE} to its "
        f"number, from 0, and {layout.LEADER} to a HOST:PORT of machine 0."
    )


def _listen(host: str, port: int) -> socket.socket:
    """Left to itself, torch would listen on every interface."""
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise ReflectoryError(
            f"Cannot listen on {host}:{port} for other machines: {error}"
        ) from error


def _join(
    compute: Compute, machine: int, place: int, host: str, port: int, listener: socket.socket | None
) -> None:
    from accelerate import PartialState

    rank, size = machine * compute.processes + place, compute.machines * compute.processes
    threads = max(torch.get_num_threads() // compute.processes, 1)
    torch.set_num_threads(threads)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": place,
        "LOCAL_WORLD_SIZE": compute.processes,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": threads,
    }
    if host == "127.0.0.1":
        loopback = "lo" if sys.platform == "linux" else "lo0"
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    os.environ.update({name: str(value) for name, value in variables.items()})
    descriptor = listener.detach() if listener else None
    store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, size, not rank, PATIENCE, master_listen_fd=descriptor
    )
    on_cpu = os.environ.get("REFLECTORY_DEVICE") == "cpu" or not torch.cuda.is_available()
    PartialState(on_cpu, store=store, rank=rank, world_size=size, timeout=PATIENCE)


@contextmanager
def _helpers(compute: Compute, leader: str) -> Iterator[Helpers]:
    helpers: Helpers = {}
    over = threading.Event()
    with ExitStack() as logs:
        try:
            for place in range(1, compute.processes):
                log = logs.enter_context(tempfile.TemporaryFile())
                variables = {**os.environ, layout.HELPER: str(place), layout.LEADER: leader}
                command = [sys.executable, *sys.orig_argv[1:]]
                helpers[subprocess.Popen(command, env=variables, stdout=log, stderr=log)] = log
            threading.Thread(target=_watch, args=[helpers, over], daemon=True).start()
            yield helpers
        finally:
            over.set()
            for helper in helpers:
                helper.kill()  # all that they had to give has been gathered
                helper.wait()


def _watch(helpers: Helpers, over: threading.Event) -> None:
    """Waiting for a dead process can last for ever, and cannot be interrupted."""
    while not over.wait(1):
        if any(helper.poll() for helper in helpers) and not over.wait(SECONDS_TO_NOTICE_A_LOSS):
            note(f"Error: {_describe_loss(helpers)}")
            os._exit(1)


def _describe_loss(helpers: Helpers) -> str:
    time.sleep(3)  # a process closes its connections before it has said why
    lines = ["Another process of this stage has ended. Run again to resume."]
    for place, (helper, log) in enumerate(helpers.items(), 1):
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        if helper.poll():
            lines.append(f"  Process {place} ended with {helper.returncode}: {''.join(last_words)}")
    return "\n".join(lines)
