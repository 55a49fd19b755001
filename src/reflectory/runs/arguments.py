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
    "train_dataset": "`problems`",
    "reward_funcs": "`reward`, which is one function",
    "args": "the settings directly, as in steps=20",
    "callbacks": "`on_step`",
    "report_to": "`on_step`, and send the metrics to your tracker from there",
    "resume_from_checkpoint": "the same `output_dir`, since repeating a call resumes it",
    "mask_truncated_completions": "`ignore_truncated`",
    "gradient_accumulation_steps": "`prompts_per_step`, since gradients are accumulated for you",
    "generation_batch_size": "`prompts_per_step`, which counts prompts and not replies",
    "use_vllm": 'backend="vllm"',
    "bf16": 'precision="bf16"',
    "gradient_checkpointing": 'compute={"activation_checkpointing": True}',
    "save_steps": 'checkpoints={"every_steps": 50}, or `keep_every_steps` to keep the models',
    "logging_steps": 'logging={"every_steps": 10}',
    "log_completions": 'logging={"replies_every_steps": 10}',
    "eval_steps": 'validation={"every_steps": 10}',
    "chat_template_kwargs": 'chat={"template_options": {...}}',
    **{
        theirs: f'the method\'s `{key}`, as in method={{"name": "{name}", "{key}": {value}}}'
        for name, key, value, others in [
            ("grpo", "kl", "0.04", ["beta"]),
            ("grpo", "rollouts", "8", ["num_generations"]),
            ("grpo", "clip_low", "0.2", ["epsilon"]),
            ("grpo", "clip_high", "0.28", ["epsilon_high"]),
            ("grpo", "std", '"none"', ["scale_rewards"]),
            ("grpo", "aggregation", '"token_mean"', ["loss_type"]),
            ("opd", "teacher", "MODEL", ["teacher_model", "teacher_model_name_or_path"]),
        ]
        for theirs in [key, *others]
    },
}


class TrainingKeys(TypedDict, total=False):
    """The keys of a `training` block, for editors and type checkers. `Training` describes them."""

    steps: int
    epochs: float
    flop_budget: float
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
    importance_cap: float
    rollouts_ahead: bool
    ignore_truncated: bool
    normalise_rewards: bool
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
    if "phases" not in keys:
        keys["method"] = parse(AnyMethod, built(method) or "grpo", "method", _THE_CALL)
    elif method is not None or "training" in keys:
        raise ReflectoryError(
            "With `phases`, each phase has its own method and training keys, as in "
            'phases=[{"method": "sft", "training": {"epochs": 1}}, ...]. Give none beside them.'
        )
    elif isinstance(phases := keys["phases"], list | tuple):
        keys["phases"] = [
            {key: built(value) for key, value in p.items()} if isinstance(p, Mapping) else p
            for p in phases
        ]
    if not keys.keys() & {"training", "phases"} and not isinstance(keys["method"], Untrained):
        raise ReflectoryError("Say how long to train, with `steps`, `epochs` or `flop_budget`.")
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


def built(method: object) -> object:
    """A class stands for its instance with the default settings."""
    return parse(method, {}, "", method.__name__) if isinstance(method, type) else method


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
    config = ModelSource(folder=str(folder)).architecture()
    context = context_length(config)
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
    chat = Chat(load_tokenizer(folder), resources.chat, config=config)
    template = len(chat.prompt("?", UNLIMITED)) + SEAM_TOKENS

    def fits(problem: Problem) -> bool:
        if most_tokens([problem.question], problem, template) <= room:
            return True
        return len(chat.encode_messages(problem.messages, UNLIMITED, tools=problem.tools)) <= room

    verdicts = [(problem, fits(problem)) for problem in problems]
    too_long = [("too_long", repr(p.question[:60])) for p, is_fit in verdicts if not is_fit]
    left_out(too_long, len(problems), name)
    return [problem for problem, is_fit in verdicts if is_fit]
