"""Starts a stage's script: `python -m reflectory.workspace.launch SCRIPT [ARGUMENTS]`."""

import os
import runpy
import sys

from reflectory.workspace import layout
from reflectory.workspace.commands import collect_garbage_rarely

if __name__ == "__main__":
    if layout.RESTORE_ONLY in os.environ:
        sys.exit("Error: this stage's result is neither in DVC's cache nor in its remote.")
    collect_garbage_rarely()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
