"""Carry out one entry of `audits`.

It runs the same problems under two conditions, for each of its arms and their starts, and writes
the differences to reports/audits/NAME.json.
"""

from reflectory.stages import running_stage
from reflectory.stages.audit import run_audit

with running_stage() as stage:
    run_audit(stage)
