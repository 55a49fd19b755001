"""Time whole training steps, ours and TRL's, on the same model, prompts, precision and threads."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from contenders import Job, run_ours, run_trl
from workloads import QUESTIONS, SHAPES, WORKLOADS, model_folder

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.workspace.commands import user_errors


def in_own_process(measure: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    """So that peak memory is the contender's own. Whatever it prints goes to standard error."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(measure, *arguments).result()


def per_token(result: dict[str, float]) -> float:
    return result["seconds"] / result["tokens"]


def compare(name: str, job: Job, micro_batches: list[int]) -> dict[str, Any]:
    """Ours runs before each of TRL's tries, so that both meet the same load on the machine."""
    own, tried = [], []
    replies = len(QUESTIONS) * job.workload.rollouts
    for size in sorted({min(size, replies) for size in micro_batches}):
        own.append(in_own_process(run_ours, job))
        note(f"{name}: ours, {own[-1]['seconds']:.1f} s")
        try:
            tried.append(in_own_process(run_trl, job, size))
            note(f"{name}: TRL with micro-batches of {size}, {tried[-1]['seconds']:.1f} s")
        except (BrokenExecutor, torch.OutOfMemoryError):
            note(f"{name}: TRL with micro-batches of {size} ran out of memory, or was killed")
    if not tried:
        raise ReflectoryError("TRL finished no run. Try smaller --micro-batches.")
    ours = {key: fmean(run[key] for run in own) for key in own[0]}
    ours["tokens"] = round(ours["tokens"])
    best = min(tried, key=per_token)
    return {
        "workload": name,
        "ours": ours,
        "trl": best,
        "speedup": per_token(best) / per_token(ours),
        "target": job.workload.target,
        "share_of_floor": ours["floor_seconds"] / ours["seconds"],
        "ours_tried": own,
        "trl_tried": tried,
    }


def describe(result: dict[str, Any]) -> str:
    ours, trl = (
        f"{1000 * per_token(side):.2f} ms a token in {side['peak_memory_gb']:.1f} GB"
        for side in (result["ours"], result["trl"])
    )
    return (
        f"{result['workload']}: {result['speedup']:.2f} times TRL (target {result['target']}). "
        f"Ours {ours}, {result['share_of_floor']:.0%} of the floor's speed. "
        f"TRL {trl}, with micro-batches of {result['trl']['micro_batch']}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    a_model = f"a hub name, a folder, or random weights in one of the shapes {', '.join(SHAPES)}"
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=a_model)
    parser.add_argument("--teacher", help="likewise; by default SmolLM2-360M, or the model's shape")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, choices=range(1, 101), default=1, metavar="N")
    parser.add_argument(
        "--micro-batches",
        nargs="+",
        type=int,
        choices=[1, 2, 4, 8, 16, 32],
        default=[4, 8],
        help="TRL runs once with each, and its best counts",
    )
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    # TRL refuses to run in one process that can see several GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if given.device == "cuda" and not torch.cuda.is_available():
        raise ReflectoryError("There is no CUDA GPU.")

    usual_teacher = given.model if given.model in SHAPES else "HuggingFaceTB/SmolLM2-360M-Instruct"
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        student = model_folder(given.model, Path(scratch))
        for name in given.workloads:
            workload, teacher = WORKLOADS[name], student
            if workload.method == "opd":
                teacher = model_folder(given.teacher or usual_teacher, Path(scratch))
            job = Job(workload, student, teacher, given.device, given.precision, given.steps)
            results.append(compare(name, job, given.micro_batches))
            print(describe(results[-1]), file=sys.stderr if given.json else sys.stdout, flush=True)
    if given.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    with user_errors():
        main()
