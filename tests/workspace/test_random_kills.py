"""A pipeline with a judge, a strategy and images, killed again and again."""

import os
import random
import re
import shutil
import signal
import time

import pytest
import seeing
from workspaces import Workspace, wait_until

pytestmark = pytest.mark.slow

KILLS = 10
BRIEF = {"max_new_tokens": 8}
TRAINING = {"steps": 6, "prompts_per_step": 2, "learning_rate": 1e-2, **BRIEF}
JUDGE = {"model": "judge", "criteria": ["Is kind"], "pass_mark": 0}
JUDGED = {"file": "own/rows.jsonl", "grader": JUDGE}
VOTE = {"name": "majority_vote", "samples": 2}
TAUGHT = {"start": "seer", "training": TRAINING}
PARAMS = {
    "seeds": [0],
    "chat": {"image_options": {"do_image_splitting": False}},
    "data": {"train": {"own": JUDGED}, "held_out_problems": 4, "validation_problems": 4},
    "models": {"seer": {"folder": "seer"}},
    "traces": {"votes": {"model": "seer", "strategy": VOTE, "sampling": BRIEF}},
    "students": {
        "judged": {**TAUGHT, "method": {"name": "grpo", "rollouts": 4}},
        "taught": {**TAUGHT, "method": {"name": "sft", "demonstrations": "votes"}},
    },
    "checkpoints": {"every_steps": 1},
    "probe": False,
    "rivals": False,
    "drift": False,
    "evaluation": BRIEF,
}


def created(root):
    workspace = Workspace.create(root, PARAMS)
    seeing.furnish(workspace, pictures=20)
    shutil.copytree(seeing.folder(seed=1), root / "judge")
    return workspace


def stages_begun(workspace):
    return re.findall(r"Running stage '(.+)'", workspace.log("dvc").read_text())


def timed(workspace):
    """Run it to its end, and return the seconds that each stage took."""
    began = {}
    with workspace.started("dvc", "repro") as dvc:
        while dvc.poll() is None:
            began = dict.fromkeys(stages_begun(workspace), time.monotonic()) | began
            time.sleep(0.05)
    assert dvc.returncode == 0, workspace.log("dvc").read_text()
    ends = [*began.values(), time.monotonic()][1:]
    return {stage: end - start for (stage, start), end in zip(began.items(), ends, strict=True)}


def kill_during(workspace, stages, seconds):
    with workspace.started("dvc", "repro") as dvc:
        wait_until(lambda: {*stages} & {*stages_begun(workspace)} or dvc.poll() is not None)
        time.sleep(seconds)
        assert dvc.poll() is None, workspace.log("dvc").read_text()
        os.killpg(dvc.pid, signal.SIGKILL)
    wait_until(lambda: not workspace.processes())


def test_ten_kills_at_random_moments_change_no_weight_and_no_result(tmp_path):
    whole, killed = created(tmp_path / "whole"), created(tmp_path / "killed")
    seconds, draw = timed(whole), random.Random(0)
    stages = [stage for stage in seconds if stage not in ("inputs", "report", "track")]
    for place in sorted(draw.sample(range(len(stages)), KILLS)):
        # A stage spends its first half on imports. It may also have ended before the last kill.
        kill_during(killed, stages[place:], draw.uniform(0.5, 1) * seconds[stages[place]])
    killed.repro()

    start = (whole.root / "seer/model.safetensors").read_bytes()
    for arm in PARAMS["students"]:
        assert killed.weights(f"{arm}-0") == whole.weights(f"{arm}-0") != start
    scores = [
        [row["score"] for row in workspace.json("reports/summary.json")["results"]]
        for workspace in (whole, killed)
    ]
    assert scores[0] == scores[1]
