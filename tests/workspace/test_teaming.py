"""Stages that run as several processes."""

import os
import signal

import psutil
import pytest
from workspaces import free_port, small_params, wait_until

pytestmark = pytest.mark.slow


def with_arm(steps, **settings):
    params = small_params(steps)
    params["students"]["one"] |= settings
    return params


def test_a_team_that_loses_a_process_says_so_and_resumes_to_the_same_weights(
    small, afresh, tmp_path
):
    small.write_params(with_arm(60, compute={"processes": 2, "strategy": "fsdp2"}))
    undisturbed = small.copy(tmp_path / "undisturbed")
    undisturbed.repro("distill@one-0")
    with small.started("dvc", "repro", "distill@one-0") as dvc:
        wait_until(lambda: small.checkpoints("distill@one-0"))
        team = psutil.Process(dvc.pid).children(recursive=True)
        listening = [c for p in team for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        [helper] = [process for process in team if process.environ().get("RANK") == "1"]
        os.kill(helper.pid, signal.SIGKILL)
        assert dvc.wait() != 0
    log = small.log("dvc").read_text()
    assert "Process 1 ended with -9" in log and "Traceback" not in log
    saved = small.checkpoints("distill@one-0")
    with small.started("dvc", "repro", "distill@one-0") as dvc:
        wait_until(lambda: small.checkpoints("distill@one-0")[-1:] > saved[-1:])
        os.killpg(dvc.pid, signal.SIGKILL)
        wait_until(lambda: not small.processes(), 60)
    small.repro("distill@one-0")
    assert small.json("models/students/one-0/training.json")["resumed_from"] > 0
    assert small.weights("one-0") == undisturbed.weights("one-0")
    assert not small.processes()


def test_two_machines_that_share_no_folder_train_one_adapter_in_bf16(small, tmp_path):
    arm = {"compute": {"machines": 2}, "adapter": {"rank": 2, "merge": False}}
    small.write_params(with_arm(4, **arm) | {"precision": "bf16"})
    assert "REFLECTORY_MACHINE" in small.refused("dvc", "repro", "distill@one-0")
    leader = {"REFLECTORY_LEADER": f"127.0.0.1:{free_port()}"}
    second = small.copy(tmp_path / "second", **leader, REFLECTORY_MACHINE="1")
    small.environment |= {**leader, "REFLECTORY_MACHINE": "0"}
    with second.started("dvc", "repro", "distill@one-0") as dvc:
        assert small.repro("evaluate@one-0") == {"distill@one-0", "evaluate@one-0"}
        assert dvc.wait() == 0
    outputs = [machine.json("records/distill/one-0.json")["outputs"] for machine in (small, second)]
    assert outputs[0] == outputs[1]
    assert (small.root / "models/students/one-0/adapter_model.safetensors").exists()
    assert small.json("records/evaluate/one-0.json")["params"]["precision"] == "bf16"
