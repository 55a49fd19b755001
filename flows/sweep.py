"""The recipe, once for each point of a grid. `python flows/sweep.py GRID [NAME]` takes JSON."""

import json
import sys
from typing import Any

from prefect import flow

from reflectory.flows import exit_when_terminated, run_grid, user_errors


@flow(name="sweep")
def run_sweep(grid: dict[str, list[Any]], name: str = "sweep") -> None:
    """Run every combination of some params, leaving the workspace's own results as they are.

    Args:
        grid: Values to try, by key, as in {"students.ARM.training.learning_rate": [1e-5, 2e-5]}.
        name: The folder under sweeps/ for the results.
    """
    run_grid(grid, name)


if __name__ == "__main__":
    try:
        grid = json.loads(sys.argv[1])
    except (IndexError, ValueError):
        sys.exit("""Error: Give one grid as JSON: '{"seeds": [[0], [1]]}'""")
    exit_when_terminated()
    with user_errors():
        run_sweep(grid, *sys.argv[2:3])
