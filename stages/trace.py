"""Store graded attempts at the training problems.

For an entry of `traces`, it samples a model's attempts or imports them from a file, grades them,
and writes data/traces/NAME/.
"""

from reflectory.stages import running_stage
from reflectory.stages.trace import collect_traces

with running_stage() as stage:
    collect_traces(stage)
