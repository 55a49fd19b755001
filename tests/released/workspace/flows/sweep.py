"""The recipe, once for each point of a grid. `python flows/sweep.py GRID [NAME]` takes JSON."""

import json
import sys
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.task_runners import ThreadPoolTaskRunner

from reflectory.errors import ReflectoryError
from reflectory.evaluation.verdict import table
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.commands import exit_when_terminated, user_errors
from reflectory.workspace.results import print_table, read_results
from reflectory.workspace.scheduling.graph import MAX_STAGES, run_graph
from reflectory.workspace.scheduling.runner import Runner


@flow(name="sweep-point", task_runner=ThreadPoolTaskRunner(max_workers=MAX_STAGES))
def run_point(folder: Path, overrides: dict[str, Any]) -> None:
    point = f"{folder.parent.name}/{folder.name}"
    runner = Runner(
        folder, {"REFLECTORY_STATE": str(layout.local_state()), layout.SWEEP_POINT: point}
    )
    run_graph(runner, runner.reproduce)


@flow(name="sweep")
def run_sweep(grid: dict[str, list[Any]], name: str = "sweep") -> None:
    """Run every combination of some params, leaving the workspace's own results as they are.

    Args:
        grid: Values to try, by key, as in {"students.ARM.training.learning_rate": [1e-5, 2e-5]}.
        name: The folder under sweeps/ for the results.
    """
    from reflectory.workspace.scheduling.sweeps import lay_out_sweep  # imports torch

    results, shown, failed = [], [], []
    # One after another, so that the stages which points share come from the cache.
    for folder, overrides in lay_out_sweep(name, grid).items():
        get_run_logger().info("%s: %s", folder.name, overrides)
        if not run_point(folder, overrides, return_state=True).is_completed():
            failed.append(overrides)
            continue
        rows = read_results(folder)
        results += [{"point": folder.name, "overrides": overrides, **row} for row in rows]
        shown += [{"Point": folder.name, **overrides, **cells} for cells in table(rows)]
    write_json(layout.SWEEPS / name / "summary.json", {"results": results})
    create_table_artifact(shown, key="sweep-results")
    if shown:
        print_table(shown)
        print(f"Each point is a workspace under {layout.SWEEPS / name}, beside summary.json.")
    if failed:
        raise ReflectoryError(f"These points failed: {failed}")


if __name__ == "__main__":
    exit_when_terminated()
    with user_errors():
        try:
            grid = json.loads(sys.argv[1])
        except (IndexError, ValueError):
            raise ReflectoryError("""Give one grid as JSON: '{"seeds": [[0], [1]]}'""") from None
        run_sweep(grid, *sys.argv[2:3])
