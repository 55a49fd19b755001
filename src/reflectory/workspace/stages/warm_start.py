"""The supervised warm start of a starting model."""

from pathlib import Path

from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.methods.arms import Arm
from reflectory.methods.baselines.sft import Sft
from reflectory.runs.run import run_training
from reflectory.tasks.data.splits import read_split
from reflectory.workspace import layout
from reflectory.workspace.config.starting_models import StartingModel
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.training_stage import alone, checkpointing, logging, record_outcome


def warm_up(
    stage: Stage, resources: Resources, start: StartingModel, policy: LanguageModel, out: Path
) -> None:
    with alone(stage):
        result = run_training(
            Arm(start=policy.name, method=Sft(), training=start.warm_start),
            start.lessons(read_split(layout.CURATED, "train")),
            resources,
            seed=start.seed,
            output_dir=out,
            checkpoint_dir=stage.checkpoint_folder,
            checkpointing=checkpointing(),
            logging=logging(),
            on_step=stage.show_history,
            policy=policy,
        )
    record_outcome(stage, result)
