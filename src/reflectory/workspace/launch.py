"""Starts a stage's script: `python -m reflectory.workspace.launch SCRIPT [ARGUMENTS]`.

Every workspace's stages/run.sh names this module, so it must never move.
"""

import os
import runpy
import sys
from pathlib import Path

from reflectory.errors import ReflectoryError
from reflectory.workspace import layout
from reflectory.workspace.commands import collect_garbage_rarely, user_errors
from reflectory.workspace.template import how_to_merge, new_version_path, require_current_pipeline


def launch(script: Path) -> None:
    if layout.RESTORE_ONLY in os.environ:
        raise ReflectoryError("this stage's result is neither in DVC's cache nor in its remote.")
    require_current_pipeline()
    if (stage := os.environ.get("DVC_STAGE", "")).startswith(("teach@", "distill@")):
        # This imports torch, which the quick stages do without.
        from reflectory.workspace.stages.distributed_launch import launch_if_distributed

        launch_if_distributed(stage)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except (ImportError, AttributeError, TypeError) as error:
        if new_version_path(script).exists():
            advice = f"It is your edit of an older version. {how_to_merge(script)}"
        elif isinstance(error, ImportError) and str(error.name).startswith("reflectory."):
            advice = (
                "Only the names in `reflectory.stages` and `reflectory.api` stay the same between "
                "versions. If Reflectory supplied this script, you can move it aside and run "
                "`reflectory init --update` to get the present one."
            )
        else:
            raise
        raise ReflectoryError(f"{script} failed: {error}. {advice}") from None


if __name__ == "__main__":
    collect_garbage_rarely()
    del sys.argv[0]
    with user_errors():
        launch(Path(sys.argv[0]))
