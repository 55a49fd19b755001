"""Starting, watching and stopping `vllm serve`.

The server takes requests on a Unix socket, in a folder that only its user can open. The processes
of a run that use it know only that folder. In it, `ready` leads to the socket while the server
holds the right weights, `wanted` asks for a restart, and `failed` says why there will be none.
"""

import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from reflectory.engine.vllm.client import Client
from reflectory.engine.vllm.installation import executable
from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.storage import write_text
from reflectory.supervisor import supervised

MOST_RESTARTS = 3
START_SECONDS = 3600  # loading and compiling a large model from a slow disk
SILENT_SECONDS = 600  # after which a server that is still running counts as dead
LOG_LINES = 40

_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # the endpoints for sleeping and for new weights
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would need a CUDA compiler
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# How those variables begin that are meant for the trainer, and would mislead the server.
_NOT_INHERITED = (
    *("PYTHONPATH", "VLLM_API_KEY", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
)


@dataclass(frozen=True)
class Launch:
    """How to start a server."""

    arguments: Sequence[str]  # of `vllm serve`
    gpus: Sequence[str]
    is_private: bool  # to this process. Otherwise a machine's processes have one between them.
    sleeps: bool = False  # whenever it is not in use, to leave its GPU to the trainer
    variables: Mapping[str, str] = field(default_factory=dict)
    restarts: bool = True


class ManagedClient(Client):
    """For a server that a `Watcher` runs, in this process or in another of the same machine."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "ready")
        self.folder = folder

    def wait_until_healthy(self) -> None:
        while not self.is_healthy():
            try:
                (self.folder / "wanted").touch()
                if (self.folder / "failed").exists():
                    raise ReflectoryError((self.folder / "failed").read_text(encoding="utf-8"))
            except FileNotFoundError:
                raise ReflectoryError("The vLLM server has been stopped.") from None
            time.sleep(0.2)


@dataclass
class Watcher:
    name: str  # of the model
    launch: Launch
    prepare: Callable[[Client], None]  # gives a new server the weights that it should hold
    _stopping: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def running(self) -> Iterator[Path]:
        """Yields the server's folder at once. The server ends with the block, or with us."""
        command = self._command()
        folder = Path(tempfile.mkdtemp(prefix="vllm-"))
        thread = threading.Thread(target=self._watch, args=[command, folder], daemon=True)
        thread.start()
        try:
            yield folder
        finally:
            self._stopping.set()
            thread.join()
            shutil.rmtree(folder, ignore_errors=True)

    def _command(self) -> list[str]:
        program = executable()
        # vLLM runs the compilers that it installs by their names.
        variables = _VARIABLES | {"PATH": f"{program.parent}:{os.environ.get('PATH', '')}"}
        variables |= self.launch.variables
        if self.launch.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.launch.gpus)
        unset = [f"-u{name}" for name in os.environ if name.startswith(_NOT_INHERITED)]
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return ["env", *unset, *assignments, str(program), "serve", *self.launch.arguments]

    def _watch(self, command: list[str], folder: Path) -> None:
        log, lives = folder / "log", 1 + MOST_RESTARTS * self.launch.restarts
        try:
            for restarts in range(lives):
                note(f"{'Restarting' if restarts else 'Starting'} the vLLM server of {self.name}.")
                self._serve(command, folder, log)
                # A server that shares a GPU would not fit if it came back during an update.
                while not (folder / "wanted").exists() and not self._stopping.wait(0.2):
                    pass
                if self._stopping.is_set():
                    return
            cause = "it has died" + f" {lives} times" * (lives > 1)
        except Exception as error:  # whatever it is, the clients must stop waiting
            cause = str(error).rstrip(".")
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        write_text(
            folder / "failed",
            f"The vLLM server of {self.name} failed: {cause}. Training resumes from its last "
            "checkpoint when you run again. The server's log ends:\n" + "\n".join(_telling(lines)),
        )

    def _serve(self, command: list[str], folder: Path, log: Path) -> None:
        """Run one server until it dies or is no longer needed."""
        socket, ready = folder / "socket", folder / "ready"
        socket.unlink(missing_ok=True)
        client, command = Client(socket), [*command, "--uds", str(socket)]
        with (
            log.open("wb") as output,
            supervised(command, 20, stdout=output, stderr=subprocess.STDOUT) as process,
        ):
            deadline = time.monotonic() + START_SECONDS
            while not client.is_healthy():
                if self._stopping.wait(0.5):
                    return
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ReflectoryError("it did not start")
            self.prepare(client)
            ready.symlink_to(socket)
            answered = time.monotonic()
            while process.poll() is None and time.monotonic() - answered < SILENT_SECONDS:
                if self._stopping.wait(1):
                    break
                # Unlike /health, this needs an answer from the engine itself.
                if client.is_healthy("/weight_info"):
                    answered = time.monotonic()
                    (folder / "wanted").unlink(missing_ok=True)
            ready.unlink()


def _telling(lines: list[str]) -> list[str]:
    """The last lines, without the stack frames that would push the first cause out of them."""
    is_frame = ['  File "' in line for line in lines]
    kept = (
        line
        for line, frame, after_frame in zip(lines, is_frame, [False, *is_frame], strict=False)
        if not (frame or after_frame or line.rstrip().endswith(("^", "~")))
    )
    return [line[:400] for line in kept][-LOG_LINES:]
