"""Forecast whether an arm will beat its start.

It examines the arm's signal, trains a short pilot that it does not keep, and writes its verdict to
reports/probes/ARM.json. With `probe: false` in params.yaml, it loads no model.
"""

from reflectory.stages import running_stage
from reflectory.stages.probe import probe_arm

with running_stage() as stage:
    probe_arm(stage)
