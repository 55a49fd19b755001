"""Make the train, validation and test sets.

It reads the sources in `data`, drops the problems that are repeated, too long or also in a test
set, and writes data/curated/.
"""

from reflectory.stages import running_stage
from reflectory.stages.curate import curate_problems

with running_stage() as stage:
    curate_problems(stage)
