"""Train one arm with one seed, whatever its method.

It trains an entry of `students` on the curated problems, resuming from .checkpoints/ if it was
interrupted, and saves the model as models/students/ARM-SEED/.
"""

from reflectory.stages import running_stage
from reflectory.stages.distill import train_student

with running_stage() as stage:
    train_student(stage)
