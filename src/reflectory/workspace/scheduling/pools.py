"""Stages on other machines. Each worker has its own clone; they share only DVC's remote.

A worker is sent params.yaml and dvc.lock, pulls what its stage reads, runs it and pushes the
result. The coordinator then restores the stage from the remote's run cache.
"""

import base64
import json
import lzma
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from prefect import flow, get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling
from prefect.types.entrypoint import EntrypointType

from reflectory.errors import ReflectoryError
from reflectory.storage import read_json, write_text
from reflectory.workspace import layout
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dvc_repo import (
    clear_stale_path_locks,
    declared_outputs,
    open_repo,
    stage_definitions,
)
from reflectory.workspace.scheduling.runner import Runner


def _place(root: Path) -> str:
    return f"{socket.gethostname()}:{root.resolve()}"


def packed(text: str) -> str:
    """Prefect takes 512 kB of parameters, which dvc.lock passes at a few hundred stages."""
    return base64.b64encode(lzma.compress(text.encode())).decode()


def unpacked(text: str) -> str:
    return lzma.decompress(base64.b64decode(text)).decode()


@flow(name="stage", flow_run_name="{stage}")
def run_stage_here(stage: str, gpus: int, params: str, lock: str, coordinator: str) -> None:
    """Run one stage in this worker's clone. `params` and `lock` are as `packed` gives them."""
    if layout.WORKER_CLONE not in os.environ:
        raise ReflectoryError("Start workers with `reflectory worker POOL`, each in its own clone.")
    root = Path(os.environ[layout.WORKER_CLONE])
    if _place(root) == coordinator:
        raise ReflectoryError("A worker needs a clone of its own, not the coordinator's workspace.")
    os.chdir(root)
    clear_stale_path_locks(root)
    write_text(layout.PARAMS, unpacked(params))
    write_text(layout.LOCK, unpacked(lock))

    runner, definitions = Runner(root), stage_definitions()
    dependencies: list[str] = definitions[stage]["deps"]
    plans = [path for path in dependencies if Path(path).is_relative_to(layout.PLANS)]
    runner.dvc("pull", "--force", *plans)
    read = {
        *dependencies,
        *(p for plan in plans for p in read_json(Path(plan)).get("folders", {}).values()),
    }
    read = {layout.output_of(Path(path)).as_posix() for path in read}
    # With the records of the stages that made them, which MLflow links this run to.
    wanted = [
        path
        for definition in definitions.values()
        for path in declared_outputs(definition)
        if read & {*declared_outputs(definition)}
        and (path in read or Path(path).is_relative_to(layout.RECORDS))
    ]
    # No stage depends on these, because the tables that name them change whenever they do.
    runner.dvc("pull", "--force", *wanted, layout.IMAGES.as_posix())
    for adapter in (Path(path) / "adapter_config.json" for path in dependencies):
        if adapter.is_file():
            runner.dvc(
                "pull", "--force", json.loads(adapter.read_bytes())["base_model_name_or_path"]
            )
    if stage.startswith("evaluate"):  # drift and preferences are measured against the start
        for model in map(Path, filter(layout.is_model, dependencies)):
            runner.dvc("pull", "--force", layout.start_of(model, read_params()).as_posix())
    runner.reproduce(stage, gpus)
    runner.dvc("push", "--run-cache", stage)


@dataclass(frozen=True)
class Pool:
    """Sends stages that run a model to a work pool. The light ones run here."""

    runner: Runner
    name: str

    def register(self) -> None:
        with open_repo(self.runner.root) as repo:
            if not repo.config["core"].get("remote"):
                raise ReflectoryError("Workers need a DVC remote: `dvc remote add -d NAME URL`.")
        with get_client(sync_client=True) as client:
            try:
                client.read_work_pool(self.name)
            except ObjectNotFound:
                client.create_work_pool(WorkPoolCreate(name=self.name, type="process"))
        deployment: Any = run_stage_here.to_deployment(
            self.name, work_pool_name=self.name, entrypoint_type=EntrypointType.MODULE_PATH
        )
        deployment.apply()

    def reproduce(self, stage: str, gpus: int) -> str:
        runner = (
            replace(self.runner, environment={layout.RESTORE_ONLY: "1"}) if gpus else self.runner
        )
        try:
            outcome = replace(runner, quiet=bool(gpus)).reproduce(stage, 0, "--pull")
        except ReflectoryError:
            if not gpus or runner.stopping.is_set():
                raise
            self._run_on_worker(stage, gpus)
            runner.reproduce(stage, 0, "--pull")
            return "Ran"
        runner.dvc("push", "--run-cache", stage)
        return outcome

    def _run_on_worker(self, stage: str, gpus: int) -> None:
        root = self.runner.root
        with open_repo(root).lock:  # DVC writes dvc.lock in place, under this lock
            lock = (root / layout.LOCK).read_text(encoding="utf-8")
        params = (root / layout.PARAMS).read_text(encoding="utf-8")
        job = {
            "stage": stage,
            "gpus": gpus,
            "params": packed(params),
            "lock": packed(lock),
            "coordinator": _place(root),
        }
        run = cast(FlowRun, run_deployment(f"stage/{self.name}", parameters=job, timeout=0))
        with get_client(sync_client=True) as client:
            while not ((state := client.read_flow_run(run.id).state) and state.is_final()):
                if self.runner.stopping.wait(1):
                    client.set_flow_run_state(run.id, Cancelling())
                    raise ReflectoryError("The run was stopped.")
        if not state.is_completed():
            raise ReflectoryError(f"{stage} ended {state.name} on its worker: {state.message}")
