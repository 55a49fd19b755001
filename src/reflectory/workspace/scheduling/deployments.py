"""Offering flows in Prefect's UI."""

from typing import Any

from prefect import Flow, get_client, serve
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound

from reflectory.workspace.config.schedule import read_schedule

FROM_PARAMS = "params"  # the slug of the schedule that params.yaml gives


def serve_flows(scheduled: Flow[..., Any], *others: Flow[..., Any]) -> None:
    """Deploy the flows, and run one at a time when asked. The first gets params' `schedule`."""
    flows = (scheduled, *others)
    options = {flow.name: _set_in_the_ui(flow.name) for flow in flows}
    if wanted := read_schedule():
        cron = CronSchedule(cron=wanted.cron, timezone=wanted.timezone)
        schedule = DeploymentScheduleCreate(schedule=cron, slug=FROM_PARAMS)
        options[scheduled.name]["schedules"].append(schedule)
    deployments: list[Any] = [flow.to_deployment(flow.name, **options[flow.name]) for flow in flows]
    serve(*deployments, limit=1)


def _set_in_the_ui(name: str) -> dict[str, Any]:
    """Deploying replaces a deployment's schedules, parameters and tags, so they are kept."""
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
    return {"schedules": schedules, "parameters": existing.parameters, "tags": existing.tags}
