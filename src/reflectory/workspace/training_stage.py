"""Training as a stage: checkpoints keyed by the stage's inputs, and curves sent as they grow."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock

from reflectory.engine import team
from reflectory.engine.model import LanguageModel
from reflectory.engine.resources import Resources
from reflectory.methods.arms import Arm, train_and_save
from reflectory.tasks.curation import read_split
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.loop import Trainer
from reflectory.training.objective import Phase
from reflectory.training.settings import Checkpointing, Compute
from reflectory.workspace import layout
from reflectory.workspace.params import parse, read_params
from reflectory.workspace.stage import Stage
from reflectory.workspace.teaming import working_as_team


def train_arm(stage: Stage, resources: Resources, arm: Arm, seed: int, out: Path) -> None:
    stage.record.tags |= {"method": arm.last_method, "start": arm.start, "seed": str(seed)}
    with working_as_team(arm.compute, stage.record.fingerprint):
        policy = resources.trainable(arm.start)
        if arm.adapter:
            arm.adapter.attach(policy, seed)
        train(stage, resources, policy, arm.expanded_phases(), seed, out, arm)


def train(
    stage: Stage,
    resources: Resources,
    policy: LanguageModel,
    phases: Sequence[Phase],
    seed: int,
    out: Path,
    arm: Arm | None = None,
) -> None:
    validation = arm.validation if arm else None
    problems = read_split(layout.CURATED, "train")
    trainer = Trainer(
        policy,
        phases,
        arm.chosen_from(problems, resources) if arm else problems,
        resources,
        seed,
        Checkpoints(stage.checkpoint_folder),
        parse(Checkpointing, read_params().get("checkpoints", {}), "checkpoints"),
        validation,
        read_split(layout.CURATED, "validation") if validation else (),
        on_step=stage.show_history,
        compute=arm.compute if arm else Compute(),
    )
    # An attempt that was told to stop may still be saving its checkpoint.
    with nullcontext() if team.rank_on_machine() else FileLock(layout.training_lock(stage.name)):
        outcome = train_and_save(trainer, out, not (arm and arm.adapter) or arm.adapter.merge)
    stage.record.history = outcome.history
    stage.record.metrics |= {"resumed_from": outcome.resumed_from, "kept_step": outcome.kept_step}
    # The cost of a model includes the steps that earlier attempts contributed.
    for name in ("seconds", "tokens/sampled", "tokens/scored", "tokens/trained"):
        earlier = outcome.history[: outcome.resumed_from]
        stage.record.metrics[f"cost/{name}"] = sum(step.get(name, 0) for step in earlier)
