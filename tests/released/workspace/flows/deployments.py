"""Offers the flows in Prefect's UI, and runs them when asked. `reflectory serve` starts this."""

from typing import Any

from prefect import get_client, serve
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from recipe import run_recipe
from sweep import run_sweep

from reflectory.workspace.schedule import read_schedule

FROM_PARAMS = "params"


def set_in_the_ui(name: str) -> dict[str, Any]:
    """Deploying replaces a deployment's schedules and parameters, so they are carried over."""
    with get_client(sync_client=True) as client:
        try:
            existing = client.read_deployment_by_name(f"{name}/{name}")
        except ObjectNotFound:
            return {"schedules": []}
    schedules = [
        DeploymentScheduleCreate(
            schedule=s.schedule, active=s.active, parameters=s.parameters, slug=s.slug
        )
        for s in existing.schedules
        if s.slug != FROM_PARAMS
    ]
    return {"schedules": schedules, "parameters": existing.parameters}


if __name__ == "__main__":
    kept = {name: set_in_the_ui(name) for name in ("recipe", "sweep")}
    if wanted := read_schedule():
        cron = CronSchedule(cron=wanted.cron, timezone=wanted.timezone)
        kept["recipe"]["schedules"].append(
            DeploymentScheduleCreate(schedule=cron, slug=FROM_PARAMS)
        )
    deployments: list[Any] = [
        flow.to_deployment(flow.name, **kept[flow.name]) for flow in (run_recipe, run_sweep)
    ]
    serve(*deployments, limit=1)
