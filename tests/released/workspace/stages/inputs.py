"""Validate params.yaml, and hash the code and the user's files that each stage uses."""

from reflectory.workspace.commands import user_errors
from reflectory.workspace.planning import write_inputs

with user_errors():
    write_inputs()
