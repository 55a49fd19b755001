"""Time whole training steps, ours and TRL's, on the same model, prompts, precision and threads."""

import argparse
import faulthandler
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from contenders import Job, run_ours, run_trl
from workloads import SHAPES, VISION_MODEL, WITH_IMAGES, WORKLOADS, model_folder

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.workspace.commands import user_errors

OUT_OF_TIME = "ran out of time"
BF16_SAMPLER = "ours_sampling_in_bf16"


def in_own_process(
    measure: Callable[..., dict[str, float]], *arguments: Any, deadline: float | None = None
) -> dict[str, float]:
    """So that peak memory is the contender's own. Whatever it prints goes to standard error."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_start, initargs=(deadline,)) as pool:
        return pool.submit(measure, *arguments).result()


def _start(deadline: float | None) -> None:
    os.dup2(2, 1)
    if deadline:  # this ends even a process that hangs in a kernel, and shows where it was
        faulthandler.dump_traceback_later(max(deadline - time.time(), 0.01), exit=True)


def result_or_error(
    measure: Callable[..., dict[str, float]], *arguments: Any, deadline: float | None = None
) -> dict[str, Any]:
    try:
        return in_own_process(measure, *arguments, deadline=deadline)
    except BrokenExecutor:
        is_late = deadline and time.time() >= deadline
        return {"error": OUT_OF_TIME if is_late else "was killed, perhaps for its memory"}
    except torch.OutOfMemoryError:
        return {"error": "ran out of memory"}
    except Exception as error:
        traceback.print_exception(error.__cause__ or error)  # the cause has the other's frames
        return {"error": f"failed with {type(error).__name__}"}


def see_one_gpu() -> None:
    """TRL refuses to run in one process that can see several GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def per_token(result: dict[str, float]) -> float:
    return result["seconds"] / result["tokens"]


def fastest(tries: list[dict[str, Any]]) -> dict[str, Any] | None:
    return min((one for one in tries if "error" not in one), key=per_token, default=None)


def trl_settings(result: dict[str, Any]) -> str:
    generation = "continuous batching" if result["continuous_batching"] else "`generate`"
    return f"{generation} and micro-batches of {result['micro_batch']}"


def compare(name: str, job: Job, micro_batches: Sequence[int]) -> dict[str, Any]:
    """Ours runs before each of TRL's tries, so that both meet the same load on the machine."""
    own, tried = [], []

    def run_both(size: int, continuous_batching: bool) -> None:
        own.append(in_own_process(run_ours, job))
        note(f"{name}: ours, {own[-1]['seconds']:.1f} s")
        found = result_or_error(run_trl, job, size, continuous_batching)
        tried.append(found | {"micro_batch": size, "continuous_batching": continuous_batching})
        outcome = found.get("error") or f"took {found['seconds']:.1f} s"
        note(f"{name}: TRL with {trl_settings(tried[-1])} {outcome}")

    for size in sorted({min(size, job.workload.replies) for size in micro_batches}):
        run_both(size, continuous_batching=False)
    if not (best := fastest(tried)):
        raise ReflectoryError("TRL finished no run. If memory ran out, lower --micro-batches.")
    # The size matters only to the update, so one try will do. Images have no continuous batching.
    if job.workload.method == "grpo" and not job.workload.with_images:
        run_both(best["micro_batch"], continuous_batching=True)
        best = fastest(tried)
    ours = {key: fmean(run[key] for run in own) for key in own[0]}
    ours["tokens"] = round(ours["tokens"])
    rounded = {}
    if job.workload.tries_bf16_sampler and (job.device, job.precision) == ("cpu", "fp32"):
        rounded[BF16_SAMPLER] = in_own_process(partial(run_ours, bf16_sampler=True), job)
    return rounded | {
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
    def cost(side: str) -> str:
        found = result[side]
        return f"{1000 * per_token(found):.2f} ms a token in {found['peak_memory_gb']:.1f} GB"

    ours, trl = cost("ours"), cost("trl")
    rounded = f" Ours, sampling in bf16, {cost(BF16_SAMPLER)}." if BF16_SAMPLER in result else ""
    return (
        f"{result['workload']}: {result['speedup']:.2f} times TRL (target {result['target']}). "
        f"Ours {ours}, {result['share_of_floor']:.0%} of the floor's speed. "
        f"TRL {trl}, with {trl_settings(result['trl'])}.{rounded}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    a_model = f"a hub name, a folder, or random weights in one of the shapes {', '.join(SHAPES)}"
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS | WITH_IMAGES, default=list(WORKLOADS)
    )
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
        help="TRL runs with each, and then with continuous batching. Its best counts",
    )
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    see_one_gpu()
    if given.device == "cuda" and not torch.cuda.is_available():
        raise ReflectoryError("There is no CUDA GPU.")

    usual_teacher = given.model if given.model in SHAPES else "HuggingFaceTB/SmolLM2-360M-Instruct"
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.workloads:
            workload = (WORKLOADS | WITH_IMAGES)[name]
            model = VISION_MODEL if workload.with_images else given.model
            student = teacher = model_folder(model, Path(scratch))
            if workload.method == "opd":
                teacher = model_folder(given.teacher or usual_teacher, Path(scratch))
            job = Job(workload, student, teacher, given.device, given.precision, given.steps)
            results.append(compare(name, job, given.micro_batches or workload.micro_batches))
            print(describe(results[-1]), file=sys.stderr if given.json else sys.stdout, flush=True)
    if given.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    with user_errors():
        main()
