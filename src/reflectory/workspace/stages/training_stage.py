"""Training as a stage: checkpoints keyed by the stage's inputs, and curves sent as they grow."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock

from reflectory.engine import distributed
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import TOKEN_COSTS
from reflectory.methods.arms import Arm
from reflectory.methods.base import Untrained
from reflectory.seeding import derive_seed
from reflectory.tasks.data.splits import read_split
from reflectory.tasks.problems import of_domains
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Checkpointing
from reflectory.training.trainer import Trainer, TrainingResult, train_and_save
from reflectory.workspace import layout
from reflectory.workspace.config.params import parse, read_params
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.stages.distributed_launch import distributed_run
from reflectory.workspace.stages.stage import Stage


def train_arm(
    stage: Stage, resources: Resources, arm: Arm, seed: int, out: Path, repeats: int = 1
) -> None:
    stage.record.tags |= {"method": arm.last_method, "start": arm.start, "seed": str(seed)}
    problems = arm.chosen_from(every := read_split(layout.CURATED, "train"), resources)
    left_out = frozenset(p.id for p in every) - {p.id for p in problems}
    held = (
        of_domains(read_split(layout.CURATED, "validation"), arm.domains) if arm.validation else []
    )
    # A team's processes must also agree on the settings that the fingerprint leaves out.
    agreed = digest([stage.record.fingerprint, arm.model_dump(mode="json")])
    with distributed_run(arm.compute, agreed), alone(stage):
        for repeat in range(repeats):
            own_seed = derive_seed(seed, "repeat", repeat) if repeat else seed
            policy = resources.trainable(arm.start)
            if arm.adapter:
                arm.adapter.attach(policy, own_seed)
            trainer = Trainer(
                policy,
                arm.expanded_phases(),
                problems,
                resources,
                own_seed,
                Checkpoints(stage.checkpoint_folder / (str(repeat) if repeats > 1 else "")),
                checkpointing(),
                arm.validation,
                held,
                on_step=(lambda _: None) if repeat else stage.show_history,
                compute=arm.compute,
                left_out=left_out,
            )
            merge = not arm.adapter or arm.adapter.merge
            record_outcome(
                stage, train_and_save(trainer, layout.repeat_of(out, repeat), merge), repeat
            )
            del policy, trainer  # to make room for the next
    if isinstance(arm.method, Untrained):
        arm.method.write_decoding_assets(out, resources.model(arm.start), problems, resources)


def checkpointing() -> Checkpointing:
    found: Checkpointing = parse(Checkpointing, read_params().get("checkpoints", {}), "checkpoints")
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
        record.metrics |= {"resumed_from": outcome.resumed_from, "kept_step": outcome.kept_step}
    # The cost of a model includes the steps that earlier attempts contributed.
    for name in ("seconds", *TOKEN_COSTS):
        earlier = sum(step.get(name, 0) for step in outcome.history[: outcome.resumed_from])
        record.metrics[f"cost/{name}"] = record.metrics.get(f"cost/{name}", 0) + earlier
