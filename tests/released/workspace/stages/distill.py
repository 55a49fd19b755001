"""Train one seed of one arm, with its repeats."""

from reflectory.methods.arms import Student
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage
from reflectory.workspace.training_stage import train_arm

with model_stage() as (stage, resources):
    name, _, seed = stage.key.partition("-")
    arm = stage.settings(Student, f"students.{name}")
    train_arm(stage, resources, arm, int(seed), layout.STUDENTS / stage.key, arm.repeats)
