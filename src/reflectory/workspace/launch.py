"""Starts a stage's script: `python -m reflectory.workspace.launch SCRIPT [ARGUMENTS]`."""

import runpy
import sys

from reflectory.workspace.commands import collect_garbage_rarely

if __name__ == "__main__":
    collect_garbage_rarely()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
