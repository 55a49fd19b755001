"""Hash what each entry of a layer reads, so that only its own inputs make it stale."""

import sys

from reflectory.workspace.commands import user_errors
from reflectory.workspace.planning import write_plans

with user_errors():
    write_plans(layer=sys.argv[1])
