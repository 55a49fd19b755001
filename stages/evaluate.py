"""Test one model on every benchmark.

The argument is the model's folder. It samples replies as `evaluation` says, grades them, and
writes them to reports/responses/NAME/.
"""

import sys
from pathlib import Path

from reflectory.stages import running_stage
from reflectory.stages.evaluate import evaluate_model

with running_stage() as stage:
    evaluate_model(stage, Path(sys.argv[1]))
