"""Running DVC on behalf of a Prefect task."""

import subprocess
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prefect import get_run_logger

from reflectory.errors import ReflectoryError
from reflectory.supervisor import supervised
from reflectory.workspace.commands import tool, tool_environment
from reflectory.workspace.scheduling.devices import Locks, reserved_gpus

DVC_HINTS = ("To track the", "git add", "To enable auto", "dvc config core", "Use `dvc push`")


@dataclass(frozen=True)
class Runner:
    root: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    stopping: threading.Event = field(default_factory=threading.Event)
    quiet: bool = False  # keep DVC's output out of the log
    held: Locks = field(default_factory=dict)  # GPUs that were reserved for it beforehand

    def reproduce(self, stage: str, gpus: int, *options: str) -> str:
        """Bring one stage up to date, and say what that took."""
        output = self.dvc("repro", "--single-item", *options, stage, gpus=gpus)
        if f"Running stage '{stage}'" in output:
            return "Ran"
        return "Restored" if "is cached" in output else "Current"

    def dvc(self, *arguments: str, gpus: int = 0) -> str:
        """Run DVC, pass its output to the task's log as it comes, and return all of it."""
        logger, lines = get_run_logger(), []
        # A file, not a pipe: a stage that outlives a cancelled flow still needs to write.
        with reserved_gpus(gpus, self.stopping) as more, tempfile.NamedTemporaryFile("ab") as log:
            held = self.held | more
            variables = {
                "CUDA_VISIBLE_DEVICES": ",".join(held),
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as nvidia-smi numbers them
                "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads would starve a stage alongside
                "PYTHONUNBUFFERED": "1",
            }
            with (
                supervised(
                    [*tool("dvc"), "--wait-for-lock", *arguments],
                    cwd=self.root,
                    env={**tool_environment(), **self.environment, **variables},
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    pass_fds=list(held.values()),
                ) as process,
                Path(log.name).open(errors="replace") as reader,
            ):
                ended = False
                while not ended:
                    ended = self.stopping.wait(0.2) or process.poll() is not None
                    for line in filter(None, map(str.rstrip, reader.readlines())):
                        lines.append(line)
                        if not self.quiet and not line.lstrip().startswith(DVC_HINTS):
                            logger.info("%s", line)
        if process.returncode:
            causes = [line for line in lines if line.startswith(("Error:", "  "))] or lines
            raise ReflectoryError("\n".join([f"`dvc {' '.join(arguments)}` failed.", *causes[-8:]]))
        return "\n".join(lines)
