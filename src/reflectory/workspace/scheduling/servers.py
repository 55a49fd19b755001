"""Starting Prefect and MLflow for a workspace. Everything listens on loopback only."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NoReturn
from urllib.request import ProxyHandler, build_opener

from reflectory.errors import ReflectoryError
from reflectory.supervisor import supervised
from reflectory.workspace import layout
from reflectory.workspace.commands import exit_when_terminated, tool, tool_environment
from reflectory.workspace.secrets import scrubbed
from reflectory.workspace.template import SCRIPTS, require_current_pipeline

HOST = "127.0.0.1"
STARTUP_SECONDS = 180


def serve_workspace(prefect_port: int, mlflow_port: int) -> NoReturn:
    from reflectory.workspace.config.schedule import read_schedule
    from reflectory.workspace.tracking.store import is_database, tracking_uri
    from reflectory.workspace.tracking.tracker import Tracker, store_errors

    read_schedule()
    require_current_pipeline(SCRIPTS)
    own_mlflow = is_database(tracking_uri())
    _require_free(prefect_port, "--prefect-port")
    prefect_url, mlflow_url = (f"http://{HOST}:{port}" for port in (prefect_port, mlflow_port))
    if own_mlflow:
        _require_free(mlflow_port, "--mlflow-port")
        with store_errors():
            runs_url = mlflow_url + Tracker().runs_page  # which makes the database, if need be
    else:
        runs_url = scrubbed(tracking_uri())
    exit_when_terminated(status=0)

    with ExitStack() as stack:
        servers = _Servers(stack, f"{prefect_url}/api")
        address = ["--host", HOST, "--port"]
        servers.start("prefect", [*tool("prefect"), "server", "start", *address, str(prefect_port)])
        if own_mlflow:
            # Not as an argument, where other users of the machine could read a password in it.
            servers.environment["MLFLOW_BACKEND_STORE_URI"] = tracking_uri()
            artifacts = (layout.local_state() / "mlflow-artifacts").as_uri()
            store = ["--no-serve-artifacts", "--workers", "1", "--default-artifact-root", artifacts]
            servers.start("mlflow", [*tool("mlflow"), "server", *store, *address, str(mlflow_port)])
            servers.wait_for(f"{mlflow_url}/health")
        servers.wait_for(f"{prefect_url}/api/health")
        is_served = partial(_was_polled_since, datetime.now(UTC))
        servers.start("deployments", [sys.executable, "flows/deployments.py"])
        servers.wait_for(f"{prefect_url}/api/deployments/name/sweep/sweep", is_served)
        print(f"Prefect: {prefect_url}\nMLflow:  {runs_url}\nCtrl-C stops both.", flush=True)
        while True:
            servers.require_running()
            time.sleep(1)


class _Servers:
    def __init__(self, stack: ExitStack, api_url: str) -> None:
        self.stack = stack
        self.logs = layout.local_state() / "logs"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.environment = {
            "PREFECT_HOME": str(layout.local_state() / "prefect"),
            "PREFECT_RUNNER_POLL_FREQUENCY": "2",
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            **tool_environment(),
            "PREFECT_API_URL": api_url,
        }

    def start(self, name: str, command: Sequence[str]) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        log = self.stack.enter_context((self.logs / f"{name}.log").open("wb"))
        self.processes[name] = self.stack.enter_context(
            supervised(command, env=self.environment, stdout=log, stderr=subprocess.STDOUT)
        )

    def require_running(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise ReflectoryError(f"The {name} process ended. See {self.logs / name}.log.")

    def wait_for(self, url: str, is_ready: Callable[[bytes], bool] = lambda _: True) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while time.monotonic() < deadline:
            self.require_running()
            with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5) as reply:
                if is_ready(reply.read()):
                    return
            time.sleep(0.5)
        raise ReflectoryError(f"{url} did not answer in {STARTUP_SECONDS} s. See {self.logs}.")


def _was_polled_since(began: datetime, deployment: bytes) -> bool:
    """After a restart, the database has the deployment before it has been renewed."""
    polled = json.loads(deployment)["last_polled"]
    return bool(polled) and datetime.fromisoformat(polled) >= began


def _require_free(port: int, option: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise ReflectoryError(f"Port {port} is not free. Choose another with {option}.") from error


def become_worker(pool: str) -> NoReturn:
    layout.require_workspace()
    require_current_pipeline()
    if not os.environ.get("PREFECT_API_URL"):
        raise ReflectoryError(
            "Set PREFECT_API_URL to the Prefect server's address, ending in /api."
        )
    # A clone has one params.yaml, so it runs one stage at a time.
    options = ["--pool", pool, "--type", "process", "--limit", "1"]
    environment = {**tool_environment(), layout.WORKER_CLONE: str(Path.cwd())}
    os.execve(sys.executable, [*tool("prefect"), "worker", "start", *options], environment)
