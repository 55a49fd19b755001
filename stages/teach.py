"""Make one teacher, which is a pair of models from before and after RL.

It trains an entry of `teachers` and saves it as models/teachers/NAME/. An entry that names two
existing models trains nothing.
"""

from reflectory.stages import running_stage
from reflectory.stages.teach import make_teacher

with running_stage() as stage:
    make_teacher(stage)
