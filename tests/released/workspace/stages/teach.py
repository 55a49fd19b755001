"""Make a teacher: a pair of models from before and after RL."""

from reflectory.methods.arms import NamedTeacher, Teacher
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage
from reflectory.workspace.training_stage import train_arm

with model_stage() as (stage, resources):
    teacher = stage.settings(Teacher, f"teachers.{stage.key}")
    out = layout.LAYERS["teachers"] / stage.key
    if isinstance(teacher, NamedTeacher):
        write_json(out / layout.NAMED_PAIR, teacher.model_dump())
    else:
        train_arm(stage, resources, teacher, teacher.seed, out)
