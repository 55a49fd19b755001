"""How time and memory grow with ten times the work.

`training` grows the steps, problems, batch or reply length of one run. The model is small and its
vocabulary large, so anything that grew with positions x vocabulary would stand out. Direct-OPD
reads four views: the student, its start, and a pair of teachers.

`pipeline` grows the arms or seeds of a real workspace, and runs it through DVC, MLflow and the
report. Its models are tiny and its probes are off, so nearly all of its time is overhead.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from against_trl import in_own_process
from contenders import peak_memory_gb
from ruamel.yaml import YAML
from workloads import random_model

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Training
from reflectory.training.trainer import Trainer
from reflectory.workspace import layout
from reflectory.workspace.commands import tool, tool_environment
from reflectory.workspace.config.params import read_params
from reflectory.workspace.scaffold import create_workspace, recipes

SHAPE = ("llama", 150_000, 64, 128, 2, 4, 2, 16)
MODELS = ("student", "teacher", "teacher.before")
BASE = {"steps": 2, "problems": 10_000, "prompts_per_step": 2, "max_new_tokens": 64}
SECONDS_BETWEEN_MEMORY_READINGS = 0.25


def train(scratch: Path, sizes: dict[str, int]) -> dict[str, float]:
    resources = Resources({name: scratch / name for name in MODELS}, ChatSettings())
    problems = [Problem(f"How much is {n} ?") for n in range(sizes.pop("problems"))]
    phases = DirectOpd(teacher="teacher", rollouts=2, anchor="exact").phases(Training(**sizes))
    checkpoints = Checkpoints(scratch / str(time.time()))
    trainer = Trainer(resources.trainable("student"), phases, problems, resources, 0, checkpoints)
    history = trainer.run().history
    totals = {name: sum(step[name] for step in history) for name in ("seconds", "tokens/sampled")}
    return totals | {"peak_memory_gb": peak_memory_gb()}


def scale_training(scratch: Path) -> None:
    for name in MODELS:
        save_folder(*random_model(*SHAPE), scratch / name)
    print("| Ten times the | Tokens sampled | Seconds | Peak memory |\n|---|---|---|---|")
    for grown in ("nothing", *BASE):
        sizes = {key: size * (10 if key == grown else 1) for key, size in BASE.items()}
        found = in_own_process(train, scratch, sizes)
        print(
            f"| {grown} | {found['tokens/sampled']:,.0f} | {found['seconds']:.1f} "
            f"| {found['peak_memory_gb']:.2f} GB |",
            flush=True,
        )


def pipeline_params(arms: int, seeds: int) -> dict[str, Any]:
    """The smoke recipe's model and data, with GRPO arms that differ in their learning rate."""
    smoke = read_params(recipes()["smoke"])
    smoke["models"]["tiny"]["warm_start"]["steps"] = 120  # enough for some right answers
    students = {
        f"arm_{number}": {
            "start": "tiny",
            "method": "grpo",
            "training": {"steps": 2, "learning_rate": 1e-4 * number, "max_new_tokens": 44},
        }
        for number in range(1, arms + 1)
    }
    return {key: smoke[key] for key in ("data", "models")} | {
        "seeds": [*range(seeds)],
        "students": students,
        "probe": False,
        "evaluation": {"max_new_tokens": 44},
    }


def reproduce(root: Path, *options: str) -> tuple[float, float]:
    """The seconds of a `dvc repro`, and the most GB that all of its processes held at once."""
    command, log = [*tool("dvc"), "repro", *options], root.with_suffix(".log")
    with log.open("w") as output:
        started, peak = time.monotonic(), 0
        dvc = subprocess.Popen(
            command, cwd=root, env=tool_environment(), stdout=output, stderr=output
        )
        top = psutil.Process(dvc.pid)
        processes = {top}  # these are kept, since MLflow's uploader outlives its parent
        while dvc.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                processes = {
                    p for p in (*processes, *top.children(recursive=True)) if p.is_running()
                }
                peak = max(peak, sum(process.memory_info().rss for process in processes))
                dvc.wait(SECONDS_BETWEEN_MEMORY_READINGS)
    if dvc.returncode:
        sys.exit(log.read_text())
    return time.monotonic() - started, peak / 1e9


def scale_pipeline(scratch: Path, arms: int, seeds: int, rows: Sequence[str]) -> None:
    print(
        "| Ten times the | Arms | Seeds | First run | Nothing to do | Report | Peak memory "
        "| Report's size |\n|---|---|---|---|---|---|---|---|"
    )
    sizes = {"nothing": (arms, seeds), "arms": (10 * arms, seeds), "seeds": (arms, 10 * seeds)}
    for grown in rows:
        create_workspace(root := scratch / grown, "smoke")
        YAML().dump(pipeline_params(*sizes[grown]), root / layout.PARAMS)
        first, peak = reproduce(root)
        again, _ = reproduce(root)
        report, _ = reproduce(root, "--force", "--single-item", "report")
        page = (root / layout.REPORTS / "index.html").stat().st_size
        print(
            f"| {grown} | {sizes[grown][0]} | {sizes[grown][1]} | {first:.0f} s | {again:.1f} s "
            f"| {report:.1f} s | {peak:.2f} GB | {page / 1e3:,.0f} kB |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["training", "pipeline"], help="default: both")
    parser.add_argument("--arms", type=int, default=1, help="of the pipeline before it is grown")
    parser.add_argument("--seeds", type=int, default=1, help="of the pipeline before it is grown")
    every_row = ["nothing", "arms", "seeds"]
    parser.add_argument("--rows", nargs="+", choices=every_row, help="of the pipeline's table")
    options = parser.parse_args()
    if min(options.arms, options.seeds) < 1:
        parser.error("--arms and --seeds must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        if options.part != "pipeline":
            scale_training(Path(folder))
        if options.part != "training":
            rows = [row for row in every_row if row in (options.rows or every_row)]
            scale_pipeline(Path(folder), options.arms, options.seeds, rows)
