"""Timing whole training steps, ours and TRL's. Each is run in a process of its own."""

import copy
import math
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from workloads import (
    IMAGE_OPTIONS,
    LEARNING_RATE,
    QUESTIONS,
    WARM_UP_TOKENS,
    Workload,
    alternating_rewards,
    pictures,
)

from reflectory.engine.loading.precision import Precision

GPU_MICRO_BATCH_TOKENS = 4608  # 32 replies of 64 tokens with their prompts, or 2 of 2,048


@dataclass(frozen=True)
class Job:
    """A short step on the bare questions pays the one-off costs, and then `steps` are timed."""

    workload: Workload
    student: Path
    teacher: Path
    device: str
    precision: Precision
    steps: int


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_memory_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def matrix_flops(job: Job) -> float:
    """The best rate of a large matrix product."""
    from reflectory.engine.loading.precision import DTYPES

    size = 2048 if job.device == "cpu" else 8192
    matrix = torch.randn(size, size, device=job.device, dtype=DTYPES[job.precision])
    product, seconds = torch.empty_like(matrix), []
    for _ in range(12):
        started = now()
        torch.mm(matrix, matrix, out=product)
        seconds.append(now() - started)
    return 2 * size**3 / min(seconds)


def run_ours(
    job: Job, with_floor: bool = True, bf16_sampler: bool = False, watching: Any = None
) -> dict[str, float]:
    """`watching` is a context manager for the timed steps."""
    from reflectory.engine.attention.prefix_tree import PrefixTree
    from reflectory.engine.chat.templates import ChatSettings
    from reflectory.engine.cpu.allocation import keep_freed_memory
    from reflectory.engine.generation.sampler import LocalGenerator
    from reflectory.engine.loading.multimodal import text_trunk
    from reflectory.engine.loading.resources import Resources
    from reflectory.images import store
    from reflectory.methods.baselines.grpo import Grpo
    from reflectory.methods.distillation.opd import Opd
    from reflectory.runs.function_reward import PythonFunction
    from reflectory.tasks.graders.dispatch import using_grader
    from reflectory.tasks.problems import Problem
    from reflectory.training.batch import Step
    from reflectory.training.learner import Learner
    from reflectory.training.objective import Setup
    from reflectory.training.settings import Training
    from reflectory.training.step import take_step

    os.environ["REFLECTORY_DEVICE"] = job.device
    keep_freed_memory()  # as every stage does
    folders = {"student": job.student, "teacher": job.teacher}
    resources = Resources(folders, ChatSettings(image_options=IMAGE_OPTIONS), job.precision)
    policy, rollouts = resources.trainable("student"), job.workload.rollouts
    distilling = job.workload.method == "opd"
    grpo = Grpo(rollouts=rollouts, aggregation="token_mean")  # TRL's default
    method = Opd(teacher="teacher", rollouts=rollouts) if distilling else grpo
    training = Training(
        steps=2 + job.steps,  # a run's last step has checks that the others do not
        prompts_per_step=len(QUESTIONS),
        learning_rate=LEARNING_RATE,
        max_new_tokens=job.workload.new_tokens,
        **({} if job.device == "cpu" else {"micro_batch_tokens": GPU_MICRO_BATCH_TOKENS}),
    )
    learner, batches = Learner(policy), []
    learner.begin_phase(training)
    sampler = None
    if bf16_sampler:  # on the policy's weights, and corrected for as a server would be
        sampler = LocalGenerator(copy.copy(policy))
        sampler.model.dtype = torch.bfloat16

    def reward(trajectories: Sequence[Any]) -> list[float]:
        """As TRL's, it reads no reply. A grader would need packages that a GPU machine may lack."""
        batches.append(trajectories)
        return alternating_rewards(len(trajectories))

    def run(number: int, questions: Any, training: Training) -> None:
        if job.workload.with_images:
            shown = zip(map(store.add, pictures(number)), questions, strict=True)
            questions = [image + question for image, question in shown]
        objective = method.objective(Setup(policy, [Problem(q, "0") for q in questions], resources))
        with using_grader(PythonFunction(function=reward)), learner.reusing_activations():
            take_step(objective, Step(number, 0, policy, training, own_generator=sampler), learner)

    run(0, QUESTIONS, training.model_copy(update={"max_new_tokens": WARM_UP_TOKENS}))
    batches.clear()
    prompts, started = job.workload.prompts(policy.chat.tokenizer), now()
    with watching or nullcontext():
        for number in range(1, 1 + job.steps):
            run(number, prompts, training)
    seconds, memory = now() - started, peak_memory_gb()

    sampled = sum(len(t.trained_positions) for batch in batches for t in batch)
    result = {"seconds": seconds, "tokens": sampled, "peak_memory_gb": memory}
    if not with_floor:
        return result
    distinct = sum(len(PrefixTree([t.model_input for t in batch]).tokens) for batch in batches)

    def products(network: Any) -> int:
        """The trunk reads each distinct token once, and the head only those that were sampled."""
        head = network.get_output_embeddings().weight.numel()
        trunk = text_trunk(network) if job.workload.with_images else network.base_model
        return (trunk.num_parameters() - head) * distinct + head * sampled

    # FLOP for each product: 2 to sample, 6 to train, and 2 for a teacher to score.
    flops = 8 * products(policy.network)
    flops += 2 * products(resources.model("teacher").network) if distilling else 0
    return result | {"floor_seconds": flops / matrix_flops(job)}


def paged_cache(job: Job, tokenizer: Any) -> dict[str, Any]:
    """Continuous batching's settings. By default it would zero half the free memory each step."""
    from transformers import ContinuousBatchingConfig

    # In small pages, a group's later replies find their prompt cached. FlashAttention needs 256.
    page = 32 if job.device == "cpu" else 256
    page_key = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
    chats = [[{"role": "user", "content": text}] for text in job.workload.prompts(tokenizer)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    longest = max(map(len, prompts)) + max(job.workload.new_tokens, WARM_UP_TOKENS)
    return {
        page_key: page,
        "num_blocks": job.workload.replies * (math.ceil(longest / page) + 1),
        "safety_margin": 0.0,  # since every reply fits
        "max_batch_tokens": 512,  # without FlashAttention, a pass costs the square of its tokens
    }


def _vision_model(folder: Path, dtype: torch.dtype) -> tuple[Any, Any]:
    """With its processor. Its encoder is frozen, as ours is."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    return model, AutoProcessor.from_pretrained(folder, **IMAGE_OPTIONS)


def run_trl(job: Job, micro_batch: int, continuous_batching: bool = False) -> dict[str, float]:
    """Of the two trainers here, only GRPO's has continuous batching."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

    from reflectory.engine.loading.precision import DTYPES

    # cuDNN's attention builds a plan for each new length, and so for each token that is sampled.
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = AutoTokenizer.from_pretrained(job.student)
    questions = [*QUESTIONS, *job.workload.prompts(tokenizer) * job.steps]
    rollouts, new_tokens = job.workload.rollouts, job.workload.new_tokens
    # For continuous batching, TRL rounds the trained weights to bf16 for good. They are loaded so,
    # because its mixed precision then adds nothing, and fails on transformers 5.27's paged cache.
    weights = DTYPES[job.precision] if continuous_batching else torch.float32
    renamed = hasattr(trl.GRPOConfig, "activation_checkpointing")  # in transformers 5.23
    settings = {
        # Its defaults, bf16 and activation checkpointing, would handicap it on a CPU.
        "bf16": job.precision == "bf16" and not continuous_batching,
        "activation_checkpointing" if renamed else "gradient_checkpointing": False,
        "use_cpu": job.device == "cpu",
        "pad_to_multiple_of": None,  # on recent GPUs it would pad 64 tokens to 128
        "disable_dropout": True,
        "shuffle_dataset": False,
        "lr_scheduler_type": "constant",
        "learning_rate": LEARNING_RATE,
        "max_steps": 1 + job.steps,
        "max_completion_length": new_tokens,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job.workload.replies // micro_batch,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    step_ends: list[float] = []
    sampled: list[int] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            trainer.generation_config.max_new_tokens = new_tokens
            step_ends.append(now())

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        # Continuous batching only logs its errors, and returns the tokens that it had by then.
        limit, stops = trainer.generation_config.max_new_tokens, trainer.eos_token_ids
        if not all(ids and (len(ids) == limit or ids[-1] in stops) for ids in completion_ids):
            raise RuntimeError("generation broke off")
        return alternating_rewards(len(completion_ids))

    with tempfile.TemporaryDirectory() as scratch:
        if job.workload.method == "opd":
            kind, config = trl.DistillationTrainer, trl.DistillationConfig(scratch, **settings)
            questions = [question for question in questions for _ in range(rollouts)]
            teacher = AutoModelForCausalLM.from_pretrained(job.teacher, dtype=DTYPES[job.precision])
            extra = {"teacher_model": teacher}
        else:
            kind, extra = trl.GRPOTrainer, {"reward_funcs": reward}
            if continuous_batching:
                settings["use_transformers_continuous_batching"] = True
                settings["transformers_continuous_batching_config"] = paged_cache(job, tokenizer)
            config = trl.GRPOConfig(scratch, **settings, num_generations=rollouts)

        class Counted(kind):
            def compute_loss(self, model: Any, inputs: Any, **options: Any) -> Any:
                sampled.append(int(inputs["completion_mask"].sum()) if step_ends else 0)
                return super().compute_loss(model, inputs, **options)

        prompts = [{"prompt": [{"role": "user", "content": text}]} for text in questions]
        if job.workload.with_images:
            shown = (image for step in range(1 + job.steps) for image in pictures(step))
            prompts = [row | {"image": image} for row, image in zip(prompts, shown, strict=True)]
            model, tokenizer = _vision_model(job.student, weights)
        else:
            model = AutoModelForCausalLM.from_pretrained(job.student, dtype=weights)
        trainer = Counted(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(prompts),
            processing_class=tokenizer,
            callbacks=[Clock()],
            **extra,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.generation_config.max_new_tokens = WARM_UP_TOKENS
        trainer.train()
    return {
        "seconds": step_ends[-1] - step_ends[0],
        "tokens": sum(sampled),
        "peak_memory_gb": peak_memory_gb(),
    }
