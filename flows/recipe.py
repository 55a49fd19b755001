"""The recipe in params.yaml as a Prefect flow. `python flows/recipe.py` runs it once."""

from typing import Annotated

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic import Field

from reflectory.flows import MAX_STAGES, exit_when_terminated, run_stages, user_errors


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
    run_stages(stages or (), parallel, retries, pool)


if __name__ == "__main__":
    exit_when_terminated()
    with user_errors():
        run_recipe()
