"""Mine training data, such as golden negatives or skills, from stored attempts.

It reads the traces that an entry of `mined` names, and writes data/mined/NAME/.
"""

from reflectory.stages import running_stage
from reflectory.stages.mine import mine_traces

with running_stage() as stage:
    mine_traces(stage)
