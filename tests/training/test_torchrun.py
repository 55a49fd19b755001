"""A script that calls `train`, started by torchrun or as Slurm would. This file is that script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny
from safetensors.torch import load_file
from workspaces import free_port

from reflectory.engine import distributed
from reflectory.engine.loading.pretrained import save_model
from reflectory.errors import ReflectoryError

NAMES = ("start", "alone", "together")
# The form from docs/how-to/scale.md in which torchrun itself listens nowhere.
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"),
    *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
]


def reward(response, truncated):  # taking `truncated` lets a reply that was cut off be scored
    return sum(map(ord, response)) % 5 / 4


def train_into(folder, name):
    from reflectory import train

    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(6)]
    method = {"name": "grpo", "rollouts": 3}
    settings = {"steps": 2, "prompts_per_step": 3, "max_new_tokens": 5, "learning_rate": 1e-3}
    train(folder / "start", rows, reward, method=method, output_dir=folder / name, **settings)
    return json.loads((folder / name / "training.json").read_text())["history"]


def start(arguments, folder, **variables):
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, **variables}
    return subprocess.Popen([sys.executable, *arguments, __file__, folder], env=environment)


def with_torchrun(folder):
    return [start(TORCHRUN, folder, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")]


def as_two_slurm_nodes_that_share_a_disk(folder):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    return [start([], folder, SLURM_PROCID=rank, **shared) for rank in "01"]


@pytest.mark.slow
@pytest.mark.parametrize("launch", [with_torchrun, as_two_slurm_nodes_that_share_a_disk])
def test_the_processes_train_one_model_as_one_process_would(launch, tmp_path):
    save_model(tiny.model(), tmp_path / "start")
    assert {process.wait(timeout=1200) for process in launch(tmp_path)} == {0}
    alone = train_into(tmp_path, "alone")
    assert all(step["grad_norm"] > 0 for step in alone)
    for rank in range(2):
        size, listening, history = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert (size, {*listening}) == (2, {"127.0.0.1"})
        for ours, theirs in zip(history, alone, strict=True):
            assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-4)
    first, *trained = (load_file(tmp_path / n / "model.safetensors") for n in NAMES)
    moved = sum((trained[0][key] - first[key]).abs().sum() for key in first)
    assert sum((trained[0][key] - trained[1][key]).abs().sum() for key in first) < moved / 50


def test_tasks_of_one_srun_stay_apart_unless_they_are_given_an_address(monkeypatch):
    slurm = {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    monkeypatch.setattr(os, "environ", slurm)
    distributed.init_process_group()
    assert distributed.world_size() == 1
    slurm["MASTER_ADDR"] = "127.0.0.1"
    with pytest.raises(ReflectoryError, match="lacks MASTER_PORT"):
        distributed.init_process_group()


if __name__ == "__main__":
    history = train_into(folder := Path(sys.argv[1]), "together")
    listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    found = [distributed.world_size(), listening, history]
    (folder / f"rank-{distributed.rank()}.json").write_text(json.dumps(found))
