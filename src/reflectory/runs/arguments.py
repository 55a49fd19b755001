"""Checking the arguments of `reflectory.train`, before any weights are loaded."""

import os
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias, TypedDict

from reflectory.engine import distributed
from reflectory.engine.chat.context_length import (
    SEAM_TOKENS,
    UNLIMITED,
    context_length,
    most_tokens,
)
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.loading.lora import adapter_base
from reflectory.engine.loading.pretrained import load_tokenizer
from reflectory.engine.loading.resources import Resources
from reflectory.engine.loading.sources import ModelSource
from reflectory.errors import ReflectoryError, suggest
from reflectory.methods.arms import Student
from reflectory.methods.base import AnyMethod, Method, Untrained
from reflectory.methods.baselines.sft import Sft
from reflectory.methods.repair.dpo import Dpo
from reflectory.runs.problems import left_out
from reflectory.settings import parse
from reflectory.tasks.problems import Problem
from reflectory.training.settings import Training

MethodLike: TypeAlias = str | Mapping[str, Any] | Method | type[Method]
"""A method's name, a map with `name` and its keys as in params, or a `Method`."""

_THE_CALL = "The call of `train`"
# What to write in place of an argument that users of TRL or of params may try.
_INSTEAD = {
    "training": "its keys directly, as in steps=20",
    "max_steps": "`steps`",
    "num_train_epochs": "`epochs`",
    "max_completion_length": "`max_new_tokens`",
    "per_device_train_batch_size": "`prompts_per_step`, which counts prompts over all devices",
    "lr_scheduler_type": "`decay`",
    "peft_config": '`adapter`, as in adapter={"rank": 16}',
    "eval_dataset": "`validation_problems`",
    "beta": 'the method\'s `kl`, as in method={"name": "grpo", "kl": 0.04}',
    **dict.fromkeys(
        ("num_generations", "rollouts"),
        'the method\'s `rollouts`, as in method={"name": "grpo", "rollouts": 8}',
    ),
}


class TrainingKeys(TypedDict, total=False):
    """The keys of a `training` block, for editors and type checkers. `Training` describes them."""

    steps: int
    epochs: float
    prompts_per_step: int
    learning_rate: float
    warmup_steps: int
    decay: Literal["none", "linear", "cosine"]
    betas: tuple[float, float]
    weight_decay: float
    max_grad_norm: float
    updates_per_step: int
    max_new_tokens: int
    temperature: float
    ignore_truncated: bool
    micro_batch_tokens: int
    batch_rows: int
    token_budget: int
    keep_every_steps: int


def refuse_unknown(keys: Collection[str], arguments: Collection[str]) -> None:
    """Of the `keys` that `train` got besides its own `arguments`."""
    for key in sorted({*keys} - Training.model_fields.keys()):
        advice = suggest(key, {*arguments, *Training.model_fields} - {"training"})
        if key in _INSTEAD:
            advice = f"Use {_INSTEAD[key]}."
        raise ReflectoryError(f"`train` has no argument '{key}'. {advice}")


def arm_of(method: object, compute: object, **keys: object) -> Student:
    """The arm that params would describe with these keys. One that is None is left out."""
    keys = {key: value for key, value in keys.items() if value is not None}
    if isinstance(method, type):
        method = parse(method, {}, "", method.__name__)
    if method is not None or "phases" not in keys:
        keys["method"] = parse(AnyMethod, method or "grpo", "method", _THE_CALL)
    if not keys.keys() & {"training", "phases"} and not isinstance(keys["method"], Untrained):
        raise ReflectoryError("Say how long to train, with `steps` or `epochs`.")
    if compute is not None:
        keys["compute"] = _for_these_processes(compute)
    arm: Student = parse(Student, keys, "", _THE_CALL)
    wanted, running = arm.compute.processes * arm.compute.machines, distributed.world_size()
    if wanted not in (1, running):
        raise ReflectoryError(
            f"`compute` asks for {wanted} processes, but the script runs as {running}. Start it "
            f"with `torchrun --nproc-per-node {arm.compute.processes} SCRIPT`."
        )
    return arm


def _for_these_processes(compute: object) -> object:
    """A launcher has started the processes already, so their number is a fact."""
    if not isinstance(compute, Mapping) or {"processes", "machines"} & compute.keys():
        return compute
    each = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if distributed.world_size() > 1 else 1
    return {"processes": each, "machines": distributed.world_size() // each, **compute}


def that_fit(
    problems: list[Problem], name: str, arm: Student, resources: Resources
) -> list[Problem]:
    """A prompt that leaves no room for its reply would end the run at the step that drew it."""
    folder = resources.folder(arm.start)
    context = context_length(ModelSource(folder=str(adapter_base(folder) or folder)).architecture())
    # Supervised methods write no reply, and leave out the solutions that do not fit themselves.
    sampled = [
        p.training.max_new_tokens for p in arm.schedule if not isinstance(p.method, Sft | Dpo)
    ]
    room = context - max(sampled, default=0)
    if room <= 0:
        raise ReflectoryError(
            f"`max_new_tokens` leaves no room for a prompt in a context of {context:,} tokens."
        )
    if not problems:
        return []
    chat = Chat(load_tokenizer(folder), resources.chat)
    template = len(chat.prompt("?", UNLIMITED)) + SEAM_TOKENS

    def fits(problem: Problem) -> bool:
        if most_tokens([problem.question], problem, template) <= room:
            return True
        return len(chat.encode_messages(problem.messages, UNLIMITED, tools=problem.tools)) <= room

    verdicts = [(problem, fits(problem)) for problem in problems]
    too_long = [("too_long", repr(p.question[:60])) for p, is_fit in verdicts if not is_fit]
    left_out(too_long, len(problems), name)
    return [problem for problem, is_fit in verdicts if is_fit]
