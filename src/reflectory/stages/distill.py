"""The `distill` stage."""

from reflectory.methods.arms import Student
from reflectory.workspace import layout
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.training_stage import train_arm

__all__ = ["train_student"]


def train_student(stage: Stage) -> None:
    """Train one entry of `students` with one seed. The stage's key is ARM-SEED."""
    name, _, seed = stage.key.partition("-")
    with model_resources(stage) as resources:
        arm = stage.settings(Student, f"students.{name}")
        train_arm(stage, resources, arm, int(seed), layout.STUDENTS / stage.key, arm.repeats)
