"""Make one starting model.

It downloads, copies or builds an entry of `models`, gives it its supervised warm start if it has
one, and saves it as models/start/NAME/.
"""

from reflectory.stages import running_stage
from reflectory.stages.prepare import prepare_model

with running_stage() as stage:
    prepare_model(stage)
