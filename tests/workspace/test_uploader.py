"""The process that uploads to MLflow, under a real DVC whose stages do nothing else."""

import socket

import pytest
from filelock import FileLock
from ruamel.yaml import YAML
from workspaces import Workspace, wait_until

STAGE = """
import os, time, psutil
from reflectory.workspace.tracking.records import Record, alive, outbox
from reflectory.workspace.tracking.uploading import UPLOADER, uploading_to_mlflow

def uploaders():
    found = psutil.process_iter(["cmdline", "cwd"])
    return [p for p in found if UPLOADER in (p.info["cmdline"] or ()) and p.info["cwd"] == here]

name, here = os.environ["DVC_STAGE"], os.getcwd()
if name == "after_the_uploader_died":
    [uploader] = uploaders()
    uploader.kill()
    psutil.wait_procs([uploader], timeout=5)
record = Record(name, name, "", time.time(), {}, {}, {})
record.save(outbox() / f"{name}.json")
with alive(name), uploading_to_mlflow(name):
    if name == "killed":
        os.kill(os.getpid(), 9)
    record.status, record.ended = "FINISHED", time.time()
    record.save(outbox() / f"{name}.json")
print("uploaded by", [uploader.pid for uploader in uploaders()])
"""


def pipeline(root, *names):
    """Its stages run in this order."""
    workspace = Workspace.create(root / "workspace")
    (workspace.root / "stage.py").write_text(STAGE)
    stages = {name: {"cmd": "exec python stage.py"} for name in names}
    YAML().dump({"stages": stages}, workspace.root / "dvc.yaml")
    return workspace


def uploaders_in(output):
    return [line for line in output.splitlines() if line.startswith("uploaded by")]


def statuses(workspace):
    return {name: run.info.status for name, run in workspace.mlflow()[1].items()}


def test_one_uploader_serves_every_stage_logs_a_kill_and_ends_with_dvc(tmp_path):
    workspace = pipeline(tmp_path, "first", "second", "killed")
    first, second = uploaders_in(workspace.refused("dvc", "repro"))
    assert first == second != "uploaded by []"
    assert statuses(workspace) == {"first": "FINISHED", "second": "FINISHED", "killed": "KILLED"}
    wait_until(lambda: not workspace.processes(), 10)
    assert not [*workspace.root.glob(".dvc/tmp/uploader*")]


@pytest.mark.slow
def test_an_uploader_that_died_is_replaced(tmp_path):
    workspace = pipeline(tmp_path, "first", "after_the_uploader_died")
    first, second = uploaders_in(workspace.run("dvc", "repro"))
    assert first != second
    assert statuses(workspace) == {"first": "FINISHED", "after_the_uploader_died": "FINISHED"}


@pytest.mark.slow
def test_an_uploader_that_hangs_is_not_waited_for_and_ends(tmp_path):
    workspace = pipeline(tmp_path, "first")
    with FileLock(workspace.root / ".reflectory/locks/mlflow"):
        assert "MLflow is slow to answer" in workspace.run("dvc", "repro")
        wait_until(lambda: not workspace.processes(), 10)
    assert workspace.json(".reflectory/outbox/first.json")["status"] == "FINISHED"


@pytest.mark.slow
def test_each_stage_that_mlflow_missed_says_so_and_keeps_its_record(tmp_path):
    workspace = pipeline(tmp_path, "first", "second")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        workspace.environment |= {"MLFLOW_TRACKING_URI": address, "no_proxy": "*"}
        assert workspace.run("dvc", "repro").count("MLflow missed this stage") == 2
    assert len([*workspace.root.glob(".reflectory/outbox/*.json")]) == 2
