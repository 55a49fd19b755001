"""The launcher of a stage's ranks, on a script that only waits for a signal and then saves."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from workspaces import wait_until

from reflectory.errors import ReflectoryError
from reflectory.training.settings import Compute
from reflectory.workspace.stages.distributed_launch import distributed_run

RANK = """
import os, pathlib, signal, sys, time
asked, rank = [], os.environ["RANK"]
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: asked.append(1))
pathlib.Path("started" + rank).touch()
while not asked:
    time.sleep(0.05)
time.sleep(2)
pathlib.Path("saved" + rank).touch()
sys.exit("Stopped " + rank)
"""
LAUNCHER = f"""
from reflectory.workspace.stages.distributed_launch import Compute, launch
raise SystemExit(launch(Compute(processes=2), ["-c", {RANK!r}]))
"""
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {LAUNCHER!r}])"


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["SIGINT", "SIGTERM", "the parent's death"])
def test_ranks_get_time_to_save_however_often_they_are_asked_to_stop(cause, tmp_path):
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PARENT], **options) as parent:
        wait_until(lambda: len([*tmp_path.glob("started*")]) == 2)
        launcher, *ranks = psutil.Process(parent.pid).children(recursive=True)
        listening = [c.laddr.ip for c in launcher.net_connections() if c.status == "LISTEN"]
        if cause.startswith("SIG"):
            for _ in range(3):
                launcher.send_signal(getattr(signal, cause))
                psutil.wait_procs(ranks, 0.3)
        else:
            parent.kill()
        output = parent.stderr.read()
    assert listening == ["127.0.0.1"]
    assert sorted(path.name for path in tmp_path.glob("saved*")) == ["saved0", "saved1"]
    assert not any(rank.is_running() for rank in ranks)
    assert "Traceback" not in output


def test_a_stage_refuses_another_number_of_processes_than_its_compute_has(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "4", "LOCAL_RANK": "0"})
    with (
        pytest.raises(ReflectoryError, match="asks for 2 processes, but 4"),
        distributed_run(Compute(processes=2), "same"),
    ):
        pass
