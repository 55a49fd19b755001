import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from workspaces import Workspace, wait_until

from reflectory.errors import ReflectoryError
from reflectory.workspace.dvc_repo import clear_stale_path_locks
from reflectory.workspace.scheduling.devices import reserved_gpus

STARTER = """
import time
from reflectory.supervisor import supervised
with supervised(["sh", "-c", "sleep 601 & sleep 602"]):
    time.sleep(600)
"""


def test_killing_the_starter_ends_its_command_and_the_commands_children(tmp_path):
    folder = Workspace(tmp_path)
    with subprocess.Popen([sys.executable, "-c", STARTER], cwd=tmp_path) as starter:
        wait_until(lambda: "sleep 601" in folder.processes(), 30)
        starter.kill()
    assert wait_until(lambda: not folder.processes(), 30)


def test_stages_never_share_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    going = threading.Event()

    def reserve(count):
        with reserved_gpus(count, going) as held:
            return list(held)

    with ThreadPoolExecutor() as pool:
        with reserved_gpus(2, going) as first:
            assert (list(first), reserve(1), reserve(0)) == (["4", "5"], ["6"], [])
            waiting = pool.submit(reserve, 2)
            with pytest.raises(TimeoutError):
                waiting.result(timeout=1)
        assert waiting.result(timeout=10) == ["4", "5"]
    with pytest.raises(ReflectoryError, match="wants 4 GPUs"):
        reserve(4)


@pytest.mark.parametrize("content", ["", '{"write": {"models": {"pid": 1, "cmd": "dvc repro"}}}'])
def test_a_lock_left_by_a_crash_is_cleared(content, tmp_path):
    lock = Workspace.create(tmp_path).root / ".dvc/tmp/rwlock"
    lock.parent.mkdir()
    lock.write_text(content)
    clear_stale_path_locks(tmp_path)
    assert not lock.exists()
