"""Run the GPU tests, time a GRPO step beside TRL's, and print a table, all within a time limit.

With REFLECTORY_STAND_IN=1 it is a rehearsal on the CPU, which measures nothing.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from against_trl import OUT_OF_TIME, result_or_error, see_one_gpu
from contenders import GPU_MICRO_BATCH_TOKENS, Job, run_ours, run_trl
from gpu_table import CONTINUOUS, GENERATE, OURS, Results, heading, row, table
from workloads import SHAPES, WORKLOADS, model_folder

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.workspace.commands import user_errors

CHECKOUT = Path(__file__).resolve().parents[1]
REHEARSAL = os.environ.get("REFLECTORY_STAND_IN") == "1"
PROMPT_TOKENS = 80  # at most, with the chat template
SHORT_REPLY = 256  # up to so many new tokens, a step is quick and noisy, so three are timed

# The most that one part may take, as a share of the whole time. One that hangs then leaves time
# for the others. At 2,048 tokens and 40 ms for each, `generate` needs a fifth of ten minutes.
TESTS_SHARE, SHORT_SHARE, LONG_SHARE = 0.35, 0.2, 0.45
# Continuous batching cannot be TRL's best once it has taken this much longer than `generate`.
GRACE_SHARE = 0.05


class TimeLimit:
    def __init__(self, minutes: float) -> None:
        self.seconds = 60 * minutes
        self.end = time.time() + self.seconds

    def deadline(self, share: float) -> float:
        return min(time.time() + share * self.seconds, self.end)


def start_tests(report: Path) -> subprocess.Popen[bytes]:
    # The file is named because other tests import packages that a GPU machine may lack.
    tests = ["tests/engine/test_gpu_paths.py", "-m", "gpu", "--tb=short", f"--junit-xml={report}"]
    return subprocess.Popen([sys.executable, "-m", "pytest", "-q", *tests], cwd=CHECKOUT, stdout=2)


def outcome_of(tests: subprocess.Popen[bytes], report: Path, deadline: float) -> tuple[bool, str]:
    """Whether they succeeded, and a sentence. Pytest alone is content if every test is skipped."""
    try:
        status = tests.wait(max(deadline - time.time(), 0))
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # so that it prints the failures that it has seen
        with suppress(subprocess.TimeoutExpired):
            tests.wait(10)
        tests.kill()
        return False, f"The GPU tests {OUT_OF_TIME}."
    if not report.exists():
        return False, "The GPU tests crashed."
    cases = ElementTree.parse(report).findall(".//testcase")
    skipped = sum(case.find("skipped") is not None for case in cases)
    failed = sum(any(part.tag in ("failure", "error") for part in case) for case in cases)
    passed = len(cases) - skipped - failed
    counts = f"{passed} passed, {failed} failed and {skipped} were skipped"
    return status == 0 and passed > 0, f"Of the GPU tests, {counts}."


def measure(contender: str, job: Job) -> dict[str, float]:
    if contender != OURS:
        size, job = trl_micro_batch(job), replace(job, device="cpu") if REHEARSAL else job
        return run_trl(job, size, continuous_batching=contender == CONTINUOUS)
    if not REHEARSAL:
        return run_ours(job, with_floor=False)
    sys.path.append(str(CHECKOUT / "tests"))
    from stand_in_device import standing_in

    with standing_in():
        return run_ours(job, with_floor=False)


def trl_micro_batch(job: Job) -> int:
    """As many tokens as ours has in a pass, or the peaks of memory could not be compared."""
    fitting = GPU_MICRO_BATCH_TOKENS // (PROMPT_TOKENS + job.workload.new_tokens)
    return max(size for size in (1, 2, 4, 8, 16, 32) if size <= max(fitting, 1))


def time_steps(model: Path, lengths: list[int], limit: TimeLimit) -> Results:
    """Continuous batching runs last, because it is the figure that can best be spared."""
    results: Results = {length: {} for length in lengths}
    order = [(length, contender) for length in results for contender in (OURS, GENERATE)]
    shares_taken: dict[int, float] = {}  # by `generate`, where it finished
    for length, contender in [*order, *((length, CONTINUOUS) for length in results)]:
        steps, share = (3, SHORT_SHARE) if length <= SHORT_REPLY else (1, LONG_SHARE)
        if is_race := contender == CONTINUOUS and length in shares_taken:
            share = shares_taken[length] + GRACE_SHARE
        job = Job(
            replace(WORKLOADS["grpo"], new_tokens=length), model, model, "cuda", "bf16", steps
        )
        started, deadline = time.time(), limit.deadline(share)
        found: dict[str, Any] = {"error": OUT_OF_TIME}
        if started < deadline:
            found = result_or_error(measure, contender, job, deadline=deadline)
        taken = time.time() - started
        if contender == GENERATE and "error" not in found:
            shares_taken[length] = taken / limit.seconds
        if is_race and found.get("error") == OUT_OF_TIME and deadline < limit.end:
            found = {"error": "stopped, being slower than `generate`", "lost": True}
        results[length][contender] = found = found | {"steps": steps}
        note(f"{row(length, contender, found)} ({taken:.0f} s in all)")
    return results


def main() -> None:
    model, lengths = ("tiny", [64, 300]) if REHEARSAL else ("qwen3-1.7b", [64, 2048])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default=model, help="its weights are random")
    parser.add_argument("--new-tokens", nargs="+", type=int, default=lengths, metavar="N")
    parser.add_argument("--minutes", type=float, default=30 if REHEARSAL else 9)
    given = parser.parse_args()
    if min(given.minutes, *given.new_tokens) <= 0:
        parser.error("--minutes and --new-tokens must be positive")
    limit = TimeLimit(given.minutes)
    if REHEARSAL:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    see_one_gpu()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if not REHEARSAL and not torch.cuda.is_available():
        raise ReflectoryError("There is no CUDA GPU. To rehearse, set REFLECTORY_STAND_IN=1.")

    title = heading(given.model, REHEARSAL)
    note(title)
    with tempfile.TemporaryDirectory() as scratch:
        with start_tests(report := Path(scratch, "tests.xml")) as tests:
            deadline = limit.deadline(TESTS_SHARE)
            folder = model_folder(given.model, Path(scratch))  # on the CPU, while the tests run
            tests_passed, tested = outcome_of(tests, report, deadline)
        note(tested)
        results = time_steps(folder, given.new_tokens, limit)
    print(f"\n{title} {tested}\n\n{table(results, REHEARSAL)}", flush=True)
    runs = [run for by_contender in results.values() for run in by_contender.values()]
    if not tests_passed or any("error" in run and "lost" not in run for run in runs):
        raise ReflectoryError("Not every part succeeded. The output above the table says why.")


if __name__ == "__main__":
    with user_errors():
        main()
