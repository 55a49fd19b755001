"""The results of `gpu_check.py` as Markdown."""

from importlib.metadata import version
from typing import Any

import torch
from against_trl import fastest, per_token

TARGET = 2  # times TRL's speed, in no more memory
OURS, GENERATE, CONTINUOUS = "Reflectory", "TRL, `generate`", "TRL, continuous batching"

Results = dict[int, dict[str, dict[str, Any]]]  # by new tokens, and then by contender


def heading(model: str, rehearsal: bool) -> str:
    versions = (
        f"torch {torch.__version__}, transformers {version('transformers')} "
        f"and TRL {version('trl')}"
    )
    step = (
        f"A GRPO step of 4 prompts × 8 replies in bf16, on random weights of the shape `{model}`."
    )
    if rehearsal:
        return f"**This is a rehearsal on a CPU, and no measurement.** {step} It used {versions}."
    return f"{step} It ran on one {torch.cuda.get_device_name()}, with {versions}."


def row(length: int, contender: str, run: dict[str, Any]) -> str:
    if "error" in run:
        return f"| {length:,} | {contender} | {run['error']} | | |"
    return (
        f"| {length:,} | {contender} | {run['seconds'] / run['steps']:.2f} s "
        f"| {1000 * per_token(run):.3f} ms | {run['peak_memory_gb']:.1f} GB |"
    )


def verdict(length: int, runs: dict[str, dict[str, Any]]) -> str:
    ours, trl = runs[OURS], fastest([runs[GENERATE], runs[CONTINUOUS]])
    if "error" in ours or not trl:
        return f"- With {length:,} new tokens, there is nothing to compare."
    speedup = per_token(trl) / per_token(ours)
    memory = ours["peak_memory_gb"] / trl["peak_memory_gb"]
    return (
        f"- With {length:,} new tokens, Reflectory has {speedup:.2f} times the speed of TRL's "
        f"fastest run, in {memory:.0%} of its memory. The target of {TARGET} times in no more "
        f"memory is {'met' if speedup >= TARGET and memory <= 1 else 'not met'}."
    )


def table(results: Results, rehearsal: bool) -> str:
    trainer = "Trainer (rehearsal, no measurement)" if rehearsal else "Trainer"
    lines = [f"| New tokens | {trainer} | A step | A sampled token | Peak memory |"]
    lines += ["|---|---|---|---|---|"]
    lines += [row(length, *run) for length, runs in results.items() for run in runs.items()]
    if not rehearsal:
        lines += ["", *(verdict(*case) for case in results.items())]
    return "\n".join(lines)
