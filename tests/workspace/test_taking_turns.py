"""How a flow hands GPUs to its stages, with plain threads in the place of Prefect's tasks."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prefect.states import Completed
from workspaces import wait_until

from reflectory.workspace.scheduling import graph
from reflectory.workspace.scheduling.devices import reserved_if_free


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(graph, "get_run_logger", logging.getLogger)
    monkeypatch.setattr(graph, "POLL_SECONDS", 0.1)
    with ThreadPoolExecutor(8) as threads:
        yield threads


def run(stages, work, pool, gpus=("0",)):
    def submit(name, upstream, held):
        assert name != "refused"
        own = pool.submit(work, name, held)
        return SimpleNamespace(
            add_done_callback=own.add_done_callback, wait=own.result, state=Completed()
        )

    return graph._run_in_turn(stages, submit, 2, gpus, threading.Event())


def is_free(*gpus):
    with reserved_if_free(len(gpus), gpus) as held:
        return held is not None


def test_a_flow_that_waits_gets_its_turn_before_another_has_finished(pool):
    order = []

    def work(name, held):
        order.append(name)
        time.sleep(0.05)

    long = pool.submit(run, {f"long{n}": ([], 1) for n in range(6)}, work, pool)
    wait_until(lambda: order, 10)
    run({"short": ([], 1)}, work, pool)
    long.result()
    assert order[-1] == "long5" and len(order) == 7


def test_a_stage_that_wants_more_gpus_than_there_are_starts_without_any(pool):
    given = {}
    stages = {"greedy": ([], 3), "modest": ([], 2), "plain": (["modest"], 0)}
    run(stages, lambda name, held: given.update({name: [*held]}), pool, ["0", "1"])
    assert given == {"greedy": [], "modest": ["0", "1"], "plain": []}


def test_a_flow_that_breaks_off_leaves_each_gpu_to_its_stage_until_that_ends(pool):
    may_end = threading.Event()
    with pytest.raises(AssertionError):
        run({"first": ([], 1), "refused": ([], 1)}, lambda *_: may_end.wait(10), pool, ["0", "1"])
    assert (is_free("0"), is_free("1")) == (False, True)
    may_end.set()
    assert wait_until(lambda: is_free("0", "1"), 10)
