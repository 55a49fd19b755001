"""The supervised warm start of a starting model."""

from pathlib import Path

from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.methods.baselines.sft import Sft
from reflectory.tasks.data.splits import read_split
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.trainer import Trainer, train_and_save
from reflectory.workspace import layout
from reflectory.workspace.config.starting_models import StartingModel
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.training_stage import alone, checkpointing, record_outcome


def warm_up(
    stage: Stage, resources: Resources, start: StartingModel, policy: LanguageModel, out: Path
) -> None:
    assert start.warm_start
    trainer = Trainer(
        policy,
        Sft().phases(start.warm_start),
        start.lessons(read_split(layout.CURATED, "train")),
        resources,
        start.seed,
        Checkpoints(stage.checkpoint_folder),
        checkpointing(),
        on_step=stage.show_history,
    )
    with alone(stage):
        record_outcome(stage, train_and_save(trainer, out))
