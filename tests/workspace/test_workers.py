"""Real Prefect workers, each in a clone of its own."""

import shutil
from contextlib import ExitStack, contextmanager

import pytest
from scheduled import serving
from workspaces import Workspace, wait_until

pytestmark = pytest.mark.slow

GRADER = """
from marks import MARK


def check(response, answer, truncated):
    return MARK
"""


@contextmanager
def worker(served, folder):
    served.workspace.run("git", "clone", ".", folder)
    shutil.copy(served.workspace.root / ".dvc/config.local", folder / ".dvc")
    clone = Workspace(
        folder,
        PREFECT_API_URL=f"{served.prefect}/api",
        MLFLOW_TRACKING_URI=served.mlflow,
        PREFECT_HOME=str(folder / ".reflectory"),
        PREFECT_WORKER_QUERY_SECONDS="1",
    )
    with clone.started("reflectory", "worker", "gpus"):
        wait_until(lambda: "started" in clone.log("reflectory").read_text())
        yield clone


def test_two_share_only_the_remote_and_a_committed_grader(small, tmp_path):
    (small.root / "graders.py").write_text(GRADER)
    (small.root / "marks.py").write_text("MARK = 0.25\n")
    small.run("git", "add", "graders.py", "marks.py")
    small.run("git", "-c", "user.name=Test", "-c", "user.email=", "commit", "-m", "A grader")
    rows = (f"What is {n} + {n % 7}?,{n + n % 7}" for n in range(40))
    (small.root / "sums.csv").write_text("\n".join(["question,answer", *rows]))  # in no clone
    with small.editing() as params:
        source = {"file": "sums.csv", "grader": "graders.py:check"}
        source["columns"] = {"answer": "answer", "solution": "answer"}
        params["data"] = {"train": {"sums": source}, "held_out_problems": 8}
        params |= {"probe": False, "rivals": False, "drift": False}
    small.run("dvc", "remote", "add", "--local", "-d", "store", tmp_path / "remote")

    with serving(small) as served, ExitStack() as stack:
        for name in ("first", "second"):
            stack.enter_context(worker(served, tmp_path / name))
        assert (state := served.run(pool="gpus")[1])["type"] == "COMPLETED", state["message"]
        records = [
            small.json(f"records/{stage}/{arm}-0.json")
            for stage in ("distill", "evaluate")
            for arm in ("one", "two")
        ]
        assert {record["tags"]["workspace"] for record in records} == {"first", "second"}
        assert small.repro() == set()
        assert small.mlflow()[1]["distill@one-0"].data.metrics["test/held_out/score"] == 0.25

        (small.root / "marks.py").write_text("MARK = 0.5\n")
        _, state = served.run(pool="gpus", stages=["evaluate_start@tiny"], retries=0)
        assert state["type"] == "FAILED" and "lacks the same marks.py" in state["message"]
