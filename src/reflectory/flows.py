"""What the scripts in a workspace's flows/ folder call.

A workspace holds copies of those scripts, so these names stay the same between releases.
"""

from reflectory.workspace.commands import exit_when_terminated
from reflectory.workspace.scheduling.deployments import serve_flows
from reflectory.workspace.scheduling.graph import MAX_STAGES, run_grid, run_stages
from reflectory.workspace.scheduling.scripts import user_errors

__all__ = [
    "MAX_STAGES",
    "exit_when_terminated",
    "run_grid",
    "run_stages",
    "serve_flows",
    "user_errors",
]
