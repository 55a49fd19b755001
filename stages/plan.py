"""Hash the models and data that each entry of one layer reads.

The argument is the layer: teachers, traces, mined or students. Each entry gets a file of its own
under .plans/LAYER/, so that it reruns only when something that it names has changed.
"""

import sys

from reflectory.stages.plan import write_plans

write_plans(layer=sys.argv[1])
