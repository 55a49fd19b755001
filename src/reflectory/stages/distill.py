"""The `distill` stage."""

from pathlib import Path

from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Student
from reflectory.methods.base import Untrained
from reflectory.methods.strategy import note_code
from reflectory.training.kept_models import share_weights
from reflectory.workspace import layout
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.training_stage import train_arm

__all__ = ["train_student"]


def train_student(stage: Stage) -> None:
    """Train one entry of `students` with one seed. The stage's key is ARM-SEED."""
    name, _, seed = stage.key.partition("-")
    # An edited dvc.yaml may still name the arm's plan, and not the plan of this seed.
    for folder in map(Path, stage.inputs.folders.values()):
        teacher = layout.output_of(folder)
        if folder not in (teacher, layout.seed_of(teacher, seed)):
            raise ReflectoryError(
                f"{stage.name} would learn from {folder}, which has another seed. In dvc.yaml, "
                "`distill` must depend on .plans/students/${key}.json."
            )
    with model_resources(stage) as resources:
        arm = stage.settings(Student, f"students.{name}")
        train_arm(stage, resources, arm, int(seed), layout.STUDENTS / stage.key, arm.repeats)
    if isinstance(arm.method, Untrained):  # DVC would keep each arm's equal copy on disk
        share_weights(Path(stage.inputs.folders[arm.start]), layout.STUDENTS / stage.key)
    # A strategy's code runs in the test, which must then be stale whenever that code is.
    note_code(layout.STUDENTS / stage.key, digest([stage.inputs.code, stage.inputs.files]))
