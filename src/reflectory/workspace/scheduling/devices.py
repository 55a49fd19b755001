"""Giving each stage GPUs of its own, across all of a user's runs on one machine."""

import fcntl
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError

POLL_SECONDS = 0.5
# Each GPU with its lock's descriptor. A child that inherits that holds the GPU while it lives.
Locks = dict[str, int]


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        listed = "" if answer.returncode else answer.stdout
    return [gpu for gpu in (listed or "").replace(",", " ").split() if gpu != "-1"]


def gpus_wanted(stage: str, declared: int, params: dict[str, Any]) -> int:
    """As many as dvc.yaml declares for the stage, or more if its `compute` block asks for more.

    Servers that have GPUs of their own add to that.
    """
    kind, _, key = stage.partition("@")
    if kind == "probe" and params["probe"] is False:
        return 0
    backend = given if isinstance(given := params.get("backend"), dict) else {}
    try:
        generating = int(backend.get("gpus", 0))
        if kind == "trace" or kind.startswith("evaluate"):
            return max(declared, int(backend.get("evaluation_gpus") or generating))
        layer = {"teach": "teachers", "distill": "students", "probe": "students"}[kind]
        arm = params[layer][key.partition("-")[0]]
        served = {*backend.get("scorers", ())} - {*(backend.get("urls") or ())}
        scoring = len(served & {*_texts_in(arm)}) * int(backend.get("scorer_gpus", 1))
        compute = arm.get("compute") or {}
        each = 2 if compute.get("frozen_views") == "own_gpu" else 1
        if kind == "probe":  # its pilot trains in one process
            return max(declared, each) + scoring
        training = max(declared, each * int(compute.get("processes", 1)))
        return training + generating + scoring if "start" in arm else declared
    except (KeyError, TypeError, ValueError, AttributeError):
        return declared  # if the block is wrong, the `inputs` stage says so


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


@contextmanager
def reserved_gpus(count: int, stopping: threading.Event) -> Iterator[Locks]:
    """Wait until so many GPUs are free, and hold them. A machine without GPUs gives none."""
    gpus = visible_gpus()
    if gpus and count > len(gpus):
        raise ReflectoryError(f"A stage wants {count} GPUs, and this machine has {len(gpus)}.")
    while not stopping.is_set():
        with reserved_if_free(count, gpus) as held:
            if held is not None:
                yield held
                return
        stopping.wait(POLL_SECONDS)
    raise ReflectoryError("The run was stopped.")


@contextmanager
def reserved_if_free(count: int, gpus: Sequence[str]) -> Iterator[Locks | None]:
    """All or nothing, so that two stages never hold half of what each needs."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reflectory"
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:
        held: Locks = {}
        for gpu in gpus:
            if len(held) < count:
                name = f"{socket.gethostname()}-gpu-{gpu.replace('/', '-')}"
                file = files.enter_context((folder / name).open("w"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                held[gpu] = file.fileno()
        yield held if len(held) == count or not gpus else None
