"""Running a training stage as several processes, on one machine or more.

The process that DVC started becomes torch's launcher, the one behind `torchrun`. It runs the
stage's script again once per rank. Each machine's first rank writes the records and the console.
"""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from reflectory.engine import distributed
from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.training.settings import Compute
from reflectory.workspace import layout
from reflectory.workspace.config.params import parse, read_params

_LOST = "Another process of this stage has ended. Run again to resume."


def launch_if_distributed(stage: str) -> None:
    """If a training stage's `compute` asks for several processes, run them all and then exit."""
    kind, _, key = stage.partition("@")
    layer, arm = {"teach": "teachers", "distill": "students"}[kind], key.partition("-")[0]
    given = read_params().get(layer, {}).get(arm, {}).get("compute", {})
    compute: Compute = parse(Compute, given, f"{layer}.{arm}.compute")
    if (needed := compute.gpus) > 1 and 0 < (visible := torch.cuda.device_count()) < needed:
        raise ReflectoryError(f"compute needs {needed} GPUs; {visible} are visible.")
    if compute.processes * compute.machines > 1 and not _is_rank():
        sys.exit(launch(compute, sys.orig_argv[1:]))


def launch(compute: Compute, python_arguments: list[str]) -> int:
    """Run this machine's ranks, and return the exit status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    machine, host, port = _rendezvous_address(compute)
    server = None if machine else distributed.serve_rendezvous(host, port)
    os.environ["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // compute.processes, 1))
    logging.disable()  # the launcher would bury a clear error under its own report
    with tempfile.TemporaryDirectory() as logs:
        config = LaunchConfig(
            min_nodes=compute.machines,
            max_nodes=compute.machines,
            nproc_per_node=compute.processes,
            rdzv_backend="static",
            rdzv_endpoint=f"{host}:{server.port if server else port}",
            rdzv_configs={"rank": machine, "timeout": distributed.TIMEOUT.seconds},
            run_id="reflectory",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(logs, dict.fromkeys(range(1, compute.processes), Std.ALL)),
        )
        try:
            _forwarding_signals(lambda: elastic_launch(config, sys.executable)(*python_arguments))
        except ChildFailedError as error:
            _report(error.failures, Path(logs))
            return 1
        except torch.distributed.DistError as error:
            raise ReflectoryError(f"The machines could not meet at {host}:{port}.") from error
    return 0


@contextmanager
def distributed_run(compute: Compute, fingerprint: str) -> Iterator[None]:
    """In each rank, around training. It joins the others, and checks that all do the same job."""
    size = int(os.environ["WORLD_SIZE"]) if _is_rank() else 1
    if (wanted := compute.processes * compute.machines) != size:
        raise ReflectoryError(f"compute asks for {wanted} processes, but {size} were started.")
    if size == 1:
        yield
        return
    try:
        distributed.init_process_group()
        if len(set(distributed.all_gather_object(fingerprint))) > 1:
            raise ReflectoryError("The machines' params, code or inputs differ.")
        yield
    except BaseException as error:
        # When one rank fails, the launcher ends the others, which must first record the cause.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
        if is_gloo or isinstance(error, torch.distributed.DistError):
            raise ReflectoryError(_LOST) from error
        raise


def _rendezvous_address(compute: Compute) -> tuple[int, str, int]:
    """This machine's number, and the host and port of machine 0."""
    if compute.machines == 1:
        return 0, distributed.LOOPBACK, 0
    with suppress(KeyError, ValueError):
        machine = int(os.environ[layout.MACHINE])
        host, port = os.environ[layout.LEADER].rsplit(":", 1)
        if 0 <= machine < compute.machines:
            return machine, host, int(port)
    raise ReflectoryError(
        f"This stage runs on {compute.machines} machines. On each, set {layout.MACHINE} to its "
        f"number, from 0, and {layout.LEADER} to a HOST:PORT of machine 0."
    )


def _is_rank() -> bool:
    """Whether a launcher started this process as one of several."""
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _forwarding_signals(run: Callable[[], object]) -> None:
    """Let the ranks answer each signal, and DVC's death, by finishing their step and saving it.

    On the main thread, torch's launcher would take the signals itself and soon kill the ranks.
    """

    def forward(number: int, _frame: object = None) -> None:
        if not (ranks := psutil.Process().children()):
            os._exit(128 + number)  # it is still waiting for other machines
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    signal.signal(signal.SIGINT, forward)
    signal.signal(signal.SIGTERM, forward)
    parent = os.getppid()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not wait([running], timeout=0.2).done:
            if os.getppid() != parent:
                parent = os.getppid()
                forward(signal.SIGTERM)
    running.result()


def _report(failures: Mapping[int, Any], logs: Path) -> None:
    """Say once what the console has not shown: a kill, or the last line of a hidden rank."""
    ranks_by_ending: dict[str, int] = {}
    for rank, failure in sorted(failures.items()):
        files = logs.glob(f"*/*/{failure.local_rank}/stderr.log")
        output = "".join(file.read_text(errors="replace") for file in files).strip()
        if output or failure.exitcode < 0:
            last_line = output.rpartition("\n")[2]
            ranks_by_ending.setdefault(f"{failure.exitcode}: {last_line}".rstrip(": "), rank)
    for ending, rank in ranks_by_ending.items():
        note(f"Process {rank} ended with {ending}")
