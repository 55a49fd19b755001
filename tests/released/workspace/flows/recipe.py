"""The recipe in params.yaml as a Prefect flow. `python flows/recipe.py` runs it once."""

from pathlib import Path
from typing import Annotated

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic import Field

from reflectory.workspace.commands import exit_when_terminated, user_errors
from reflectory.workspace.scheduling.graph import MAX_STAGES, Reproduce, run_graph
from reflectory.workspace.scheduling.pools import Pool
from reflectory.workspace.scheduling.runner import Runner


@flow(name="recipe", task_runner=ThreadPoolTaskRunner(max_workers=MAX_STAGES))
def run_recipe(
    stages: list[str] | None = None,
    parallel: Annotated[int, Field(ge=0)] = 0,
    retries: Annotated[int, Field(ge=0)] = 1,
    pool: str = "",
) -> None:
    """Bring the recipe's results up to date.

    Args:
        stages: Run only these and what they need, as in distill@ARM-0. By default, all.
        parallel: How many stages run at once. 0 means one for each GPU, and at least two.
        retries: Further tries for a stage that fails. Training resumes from its checkpoint.
        pool: A work pool for the stages that run a model. By default, this machine runs them.
    """
    runner = Runner(Path.cwd())
    reproduce: Reproduce = runner.reproduce
    if pool:
        workers = Pool(runner, pool)
        workers.register()
        reproduce, parallel = workers.reproduce, parallel or MAX_STAGES
    run_graph(runner, reproduce, stages or (), parallel, retries)


if __name__ == "__main__":
    exit_when_terminated()
    with user_errors():
        run_recipe()
