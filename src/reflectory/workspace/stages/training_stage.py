"""Training as a stage: checkpoints keyed by the stage's inputs, and curves sent as they grow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from filelock import FileLock

from reflectory.engine import distributed
from reflectory.engine.loading.resources import Resources
from reflectory.engine.spending import COSTS
from reflectory.methods.arms import Arm
from reflectory.runs.run import run_training
from reflectory.seeding import derive_seed
from reflectory.tasks.data.splits import read_split
from reflectory.training.settings import Checkpointing, Logging
from reflectory.training.trainer import TrainingResult
from reflectory.workspace import layout
from reflectory.workspace.config.params import parse, read_params
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.stages.distributed_launch import distributed_run
from reflectory.workspace.stages.stage import Stage


def train_arm(
    stage: Stage, resources: Resources, arm: Arm, seed: int, out: Path, repeats: int = 1
) -> None:
    stage.record.tags["seed"] = str(seed)
    with training(stage, resources, arm) as train:
        for repeat in range(repeats):
            result = train(
                seed=derive_seed(seed, "repeat", repeat) if repeat else seed,
                output_dir=layout.repeat_of(out, repeat),
                checkpoint_dir=stage.checkpoint_folder / (str(repeat) if repeats > 1 else ""),
                on_step=None if repeat else stage.show_history,
            )
            record_outcome(stage, result, repeat)


@contextmanager
def training(
    stage: Stage, resources: Resources, arm: Arm
) -> Iterator[Callable[..., TrainingResult]]:
    """Yield `run_training`, with the arguments that all of the stage's runs share."""
    stage.record.tags |= {"method": arm.last_method, "start": arm.start}
    problems = read_split(layout.CURATED, "train")
    validation_problems = read_split(layout.CURATED, "validation")
    # The processes must also agree on the settings that the fingerprint leaves out.
    agreed = digest([stage.record.fingerprint, arm.model_dump(mode="json"), logging().model_dump()])
    with distributed_run(arm.compute, agreed), alone(stage):
        yield partial(
            run_training,
            arm,
            problems,
            resources,
            checkpointing=checkpointing(),
            logging=logging(),
            validation_problems=validation_problems,
        )


def checkpointing() -> Checkpointing:
    found: Checkpointing = parse(Checkpointing, read_params().get("checkpoints", {}), "checkpoints")
    return found


def logging() -> Logging:
    found: Logging = parse(Logging, read_params().get("logging") or {}, "logging")
    return found


@contextmanager
def alone(stage: Stage) -> Iterator[None]:
    """An attempt that was told to stop may still be saving its checkpoint."""
    with nullcontext() if distributed.local_rank() else FileLock(layout.training_lock(stage.name)):
        yield


def record_outcome(stage: Stage, outcome: TrainingResult, repeat: int = 0) -> None:
    record = stage.record
    if repeat:
        record.further_histories.append(outcome.history)
    else:
        record.history, record.specimens = outcome.history, outcome.specimens
        record.replies = outcome.replies
        record.metrics |= {"resumed_from": outcome.resumed_from, "kept_step": outcome.kept_step}
    # The cost of a model includes the steps that earlier attempts contributed.
    for name in ("seconds", *COSTS):
        earlier = sum(step.get(name, 0) for step in outcome.history[: outcome.resumed_from])
        record.metrics[f"cost/{name}"] = record.metrics.get(f"cost/{name}", 0) + earlier
