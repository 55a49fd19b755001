"""What the scripts in a workspace's stages/ folder call. There is one module for each script.

A workspace holds copies of those scripts, so the names in each module's `__all__` stay the same
between releases. The modules are separate because a stage reruns when any code that its script
imports has changed.
"""

from reflectory.workspace.stages.stage import Stage, running_stage

__all__ = ["Stage", "running_stage"]
