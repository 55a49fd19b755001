"""The `teach` stage."""

from reflectory.methods.arms import NamedTeacher, Teacher
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.stages.model_stage import model_resources
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.stages.teacher_seeds import train_each_seed
from reflectory.workspace.stages.training_stage import train_arm

__all__ = ["make_teacher"]


def make_teacher(stage: Stage) -> None:
    """Train one entry of `teachers`, or write down which two existing models it names."""
    out = layout.LAYERS["teachers"] / stage.key
    with model_resources(stage) as resources:
        teacher = stage.settings(Teacher, f"teachers.{stage.key}")
        if isinstance(teacher, NamedTeacher):
            write_json(out / layout.NAMED_PAIR, teacher.model_dump())
        elif teacher.seed == "each":
            train_each_seed(stage, resources, teacher, out)
        else:
            train_arm(stage, resources, teacher, teacher.seed, out)
