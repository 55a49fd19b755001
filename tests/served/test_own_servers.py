"""Servers that Reflectory starts, watches and stops itself."""

import os
import signal
import sys
from contextlib import nullcontext, suppress
from multiprocessing.connection import Listener
from unittest.mock import Mock

import psutil
import pytest
import serving
import torch
from workspaces import Workspace, small_params, wait_until

from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.trajectory import Request
from reflectory.engine.vllm import process, transfer
from reflectory.engine.vllm.process import ManagedClient
from reflectory.errors import ReflectoryError
from reflectory.tasks.problems import Problem

GRPO = {"name": "grpo", "rollouts": 4}


def server_processes(root=None):
    """Of the servers that were started for tests in this file, which listen on Unix sockets."""
    found = []
    for child in (root or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            if "--uds" in child.cmdline() and "reflectory.supervisor" in child.cmdline():
                found += child.children(recursive=True)
    return found


def kill_at(step):
    def on_step(history):
        if len(history) == step:
            running = server_processes()
            for part in running:
                listening = [c for c in part.net_connections() if c.status == psutil.CONN_LISTEN]
                assert {c.laddr.ip for c in listening} <= {"127.0.0.1"}
            running[0].kill()

    return on_step


def test_a_killed_server_comes_back_with_the_newest_weights(folders, tmp_path, capfd):
    resources = serving.resources(folders, name="vllm")
    options = {"adapter": {"rank": 4}, "learning_rate": 1e-2}
    result = serving.train(resources, tmp_path, GRPO, on_step=kill_at(2), **options)
    assert max(step["sampler_gap"] for step in result.history) < 1e-3
    assert capfd.readouterr().err.count("Restarting the vLLM server") == 1
    assert not server_processes()


def test_a_server_that_stays_dead_ends_the_run_with_its_log_and_it_resumes(
    folders, url, tmp_path, monkeypatch
):
    monkeypatch.setattr(process, "MOST_RESTARTS", 0)
    with pytest.raises(ReflectoryError, match=r"(?s)has died.* log ends:.*APIServer"):
        serving.train(serving.resources(folders, gpus=1), tmp_path, GRPO, on_step=kill_at(2))
    assert not server_processes()
    result = serving.train(serving.resources(folders, urls={"student": url}), tmp_path, GRPO)
    assert result.resumed_from == 2 and result.history[2]["sampler_gap"] < 1e-3


def test_a_server_that_dies_while_it_takes_weights_ends_up_with_those(
    folders, tmp_path, monkeypatch
):
    post, resets = ManagedClient.post, []

    def dying_once(client, path, body=None):
        if path == "/reset_prefix_cache" and not resets.append(path) and len(resets) == 2:
            psutil.wait_procs([part for part in server_processes() if not part.kill()])
        return post(client, path, body)

    monkeypatch.setattr(ManagedClient, "post", dying_once)
    result = serving.train(serving.resources(folders, gpus=1), tmp_path, GRPO, steps=2)
    assert result.history[0]["grad_norm"] > 0 and result.history[1]["sampler_gap"] < 1e-4


def test_a_server_whose_engine_hangs_is_given_up(folders, tmp_path, monkeypatch):
    def freeze(history):
        monkeypatch.setattr(process, "SILENT_SECONDS", 5)
        next(part for part in server_processes() if "EngineCore" in part.name()).suspend()

    monkeypatch.setattr(process, "MOST_RESTARTS", 0)
    with pytest.raises(ReflectoryError, match="has died"):
        serving.train(serving.resources(folders, gpus=1), tmp_path, GRPO, on_step=freeze)
    assert not server_processes()


def test_a_padded_head_is_cut_as_the_trainer_cuts_it(folders, tmp_path):
    resources = serving.resources({"student": folders["padded"]}, name="vllm")
    result = serving.train(resources, tmp_path, GRPO, temperature=0.7, steps=2)
    assert max(step["sampler_gap"] for step in result.history) < 1e-3


class Link:
    """The trainer's end of the stand-in for NCCL in `vllm_on_cpu.links`."""

    def __init__(self, address):
        self.listener = Listener(str(address))

    def unique_id(self):
        return self.listener.address.encode().ljust(128, b"\0")

    def init_rank(self, size, key, rank):
        assert (size, rank) == (2, 0)
        return self.listener.accept()

    def all_reduce(self, tensors, comms):
        self.broadcast(tensors, comms)

    def broadcast(self, tensors, comms):
        comms[0].send_bytes(tensors[0].view(torch.uint8).numpy().tobytes())


@pytest.mark.parametrize("gpus", [0, 1], ids=["ipc", "nccl"])
def test_weights_that_go_direct_arrive_and_touch_no_disk(gpus, folders, tmp_path, monkeypatch):
    """vLLM's own engines receive them. Only what lies between the two is replaced."""
    monkeypatch.setattr(transfer, "nccl", Link(tmp_path / "link"))
    monkeypatch.setattr(transfer, "reduce_tensor", lambda t: (None, (t.tolist(), *[0] * 6)))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(uuid="one"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)

    def on_step(history):
        assert not list(tmp_path.rglob("*.safetensors"))

    resources = serving.resources(folders, gpus=gpus, transfer="direct")
    result = serving.train(resources, tmp_path, GRPO, on_step=on_step, learning_rate=1e-2)
    assert result.history[0]["grad_norm"] > 0
    assert max(step["sampler_gap"] for step in result.history) < 1e-3


def test_a_server_that_cannot_start_says_why(folders):
    resources = serving.resources(folders, name="vllm")
    resources.servers.settings = resources.backend.model_copy(update={"arguments": ["--nonsense"]})
    with (
        pytest.raises(ReflectoryError, match=r"(?s)did not start.*unrecognized .*--nonsense"),
        resources.generating("student") as generator,
    ):
        generate(generator, [Request(Problem("Why?"))], Sampling(max_new_tokens=2), 0)


def test_a_server_ends_with_the_process_that_started_it(folders):
    script = (
        "import sys, serving, pathlib\n"
        "resources = serving.resources({'a': pathlib.Path(sys.argv[1])}, name='vllm')\n"
        "with resources.generating('a') as generator, generator.server.awake(): input()"
    )
    paths = os.pathsep.join([os.path.dirname(serving.__file__), os.environ.get("PYTHONPATH", "")])  # noqa: PTH120
    command = [sys.executable, "-c", script, folders["student"]]
    with psutil.Popen(command, stdin=-1, env=os.environ | {"PYTHONPATH": paths}) as starter:
        wait_until(lambda: server_processes(starter))
        running = server_processes(starter)
        starter.send_signal(signal.SIGKILL)
    assert not psutil.wait_procs(running, timeout=60)[1]


def test_a_pipeline_trains_traces_and_evaluates_on_servers(folders, url, tmp_path):
    """The student's server is the user's, and the teacher's are started by the stages."""
    params = small_params()
    method = {"name": "opd", "teacher": "big", "tokens": "top_k", "top_k": 4, "rollouts": 2}
    training = {"steps": 2, "prompts_per_step": 2, "max_new_tokens": 6, "rollouts_ahead": True}
    params |= {
        "models": {
            "tiny": {"folder": str(folders["student"])},
            "big": {"folder": str(folders["teacher"])},
        },
        "traces": {"own": {"model": "tiny", "problems": 4, "sampling": {"max_new_tokens": 4}}},
        "students": {"one": {"start": "tiny", "method": method, "training": training}},
        "probe": False,
        "evaluation": {"max_new_tokens": 4},
        "backend": {
            "name": "vllm",
            "scorers": ["big"],
            "urls": {"tiny": url},
            "arguments": [*serving.ARGUMENTS],
        },
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    workspace.repro()
    history = workspace.json("models/students/one-0/training.json")["history"]
    assert [step["policy_lag"] for step in history] == [0, 1]
    assert history[0]["sampler_gap"] < 1e-3 and history[0]["loss/divergence"] > 0
    assert {row["name"] for row in workspace.json("reports/summary.json")["results"]} == {
        "tiny",
        "big",
        "one",
    }
    assert workspace.json("records/trace/own.json")["metrics"]["cost/tokens/sampled"] > 0
    assert not workspace.processes("--uds")

    with workspace.editing() as edited:
        edited["backend"] |= {"gpus": 1, "urls": {"tiny": url + "/"}}
    assert not {"distill@one-0", "trace@own", "evaluate@one-0"} & {*workspace.repro()}
