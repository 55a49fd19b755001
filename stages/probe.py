"""Say whether an arm's signal is worth training on.

It samples from the arm's starting model, updates no weights, and writes its findings to
reports/probes/ARM.json. With `probe: false` in params.yaml, it loads no model.
"""

from reflectory.stages import running_stage
from reflectory.stages.probe import probe_arm

with running_stage() as stage:
    probe_arm(stage)
