"""Driving real workspaces from tests."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from reflectory.workspace.cli.main import main
from reflectory.workspace.commands import tool_environment
from reflectory.workspace.config.checks import check_recipe
from reflectory.workspace.config.params import read_params
from reflectory.workspace.scaffold import create_workspace, recipes
from reflectory.workspace.scheduling.sweeps import overridden

CHECKOUT = Path(__file__).parents[1]


def params_of(recipe):
    """With YAML's aliases undone, so that a test can change one arm alone."""
    return json.loads(json.dumps(read_params(recipes()[recipe])))


def smoke_params():
    return params_of("smoke")


def small_params(steps=3):
    """One model and two arms: the least that has a graph worth scheduling."""
    params = smoke_params()
    del params["models"]["tiny"]["warm_start"]
    arm = {"start": "tiny", "method": "sft", "training": {"steps": steps, "learning_rate": 0.003}}
    other = {**arm, "training": {"steps": 3, "learning_rate": 0.001}}
    return params | {
        "teachers": {},
        "traces": {},
        "mined": {},
        "students": {"one": arm, "two": other},
    }


class Workspace:
    def __init__(self, root, **environment):
        self.root = root
        self.environment = {
            **tool_environment(),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "SHELL": "/bin/sh",  # as under cron or Docker
            **environment,
        }

    @classmethod
    def create(cls, root, params=None, **environment):
        create_workspace(root, "smoke")
        workspace = cls(root, **environment)
        if params:
            workspace.write_params(params)
        return workspace

    def copy(self, root, **environment):
        """With its results and cache, and a new MLflow store."""
        shutil.copytree(self.root, root, ignore=shutil.ignore_patterns("mlflow*", "tmp"))
        return Workspace(root, **environment)

    def run(self, *command, ok=True):
        done = subprocess.run(
            command,
            cwd=self.root,
            env=self.environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=1200,
        )
        assert (done.returncode == 0) == ok, done.stdout
        return done.stdout

    def refused(self, *command):
        output = self.run(*command, ok=False)
        assert "Traceback" not in output, output
        return output

    def repro(self, *targets):
        """The stages that really ran, besides those that make no result."""
        ran = re.findall(r"Running stage '(.+)'", self.run("dvc", "repro", *targets))
        return set(ran) - {"inputs", "track"}

    @contextmanager
    def started(self, *command):
        with self.log(command[0]).open("w") as log:
            options = {"cwd": self.root, "env": self.environment, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 15)
            process.wait(timeout=120)

    def log(self, program):
        return self.root.with_name(f"{self.root.name}.{Path(program).name}.log")

    def processes(self, containing=""):
        """The commands of live processes that work in this workspace."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if Path(process.cwd()).is_relative_to(self.root) and containing in command:
                    found.append(command)
        return found

    def write_params(self, params):
        YAML().dump(params, self.root / "params.yaml")

    @contextmanager
    def editing(self):
        params = json.loads(json.dumps(read_params(self.root / "params.yaml")))
        yield params
        self.write_params(params)

    def json(self, path):
        return json.loads((self.root / path).read_text())

    def weights(self, student):
        return (self.root / "models/students" / student / "model.safetensors").read_bytes()

    def checkpoints(self, stage):
        return sorted((self.root / ".checkpoints" / stage).glob("*/step-*.json"))

    def mlflow(self, uri=None):
        """A client, and the newest run of each stage."""
        from mlflow import MlflowClient

        client = MlflowClient(uri or f"sqlite:///{self.root}/.reflectory/mlflow.db")
        experiment = client.get_experiment_by_name("reflectory").experiment_id
        runs = client.search_runs([experiment], order_by=["start_time"])
        return client, {run.info.run_name: client.get_run(run.info.run_id) for run in runs}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=300, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found


def checked(**changes):
    """The smoke recipe with these changes, written to the working folder and checked there."""
    Workspace(Path()).write_params(overridden(smoke_params(), changes))
    return check_recipe()


def command(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["reflectory", *arguments])
        main()
    return ended.value.code
