"""Offering flows in Prefect's UI."""

from datetime import UTC, datetime
from typing import Any

from prefect import Flow, get_client, serve
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from reflectory.workspace.config.schedule import read_schedule

FROM_PARAMS = "params"  # the slug of the schedule that params.yaml gives
# Version 0.1.0 paused its deployments whenever it ended. Only under this mark is a pause a user's.
MARK = "reflectory"


def serve_flows(scheduled: Flow[..., Any], *others: Flow[..., Any]) -> None:
    """Deploy the flows, and run one at a time when asked. The first gets params' `schedule`."""
    flows = (scheduled, *others)
    options = {flow.name: _set_in_the_ui(flow.name) for flow in flows}
    schedules = options[scheduled.name]["schedules"]
    is_active = all(one.active for one in schedules if one.slug == FROM_PARAMS)
    schedules[:] = [one for one in schedules if one.slug != FROM_PARAMS]
    if wanted := read_schedule():
        cron = CronSchedule(cron=wanted.cron, timezone=wanted.timezone)
        schedules.append(
            DeploymentScheduleCreate(schedule=cron, active=is_active, slug=FROM_PARAMS)
        )
    deployments: list[Any] = [
        flow.to_deployment(flow.name, version=MARK, **options[flow.name]) for flow in flows
    ]
    for flow in flows:
        _close_earlier_runs(flow.name)
    # Pausing would delete the coming runs, and leave no sign of those that are then missed.
    serve(*deployments, limit=1, pause_on_shutdown=False)


def _close_earlier_runs(name: str) -> None:
    """Prefect would start every overdue run at once, and show a dead one as running for ever."""
    overdue = {
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "tags": {"all_": ["auto-scheduled"]},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    begun = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    endings = [
        (overdue, Cancelled, "It was missed, because `reflectory serve` was not running."),
        (begun, Crashed, "`reflectory serve` ended during it. The next run resumes its work."),
    ]
    named = {"name": {"any_": [name]}}
    with get_client(sync_client=True) as client:
        for wanted, ending, message in endings:
            while runs := client.read_flow_runs(  # a page at a time
                flow_filter=FlowFilter.model_validate(named),
                deployment_filter=DeploymentFilter.model_validate(named),
                flow_run_filter=FlowRunFilter.model_validate(wanted),
            ):
                for run in runs:
                    client.set_flow_run_state(run.id, ending(message=message), force=True)


def _set_in_the_ui(name: str) -> dict[str, Any]:
    """Deploying replaces a deployment's schedules, parameters, tags and pause, so they are kept."""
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
    ]
    return {
        "schedules": schedules,
        "parameters": existing.parameters,
        "tags": existing.tags,
        "paused": existing.paused and existing.version == MARK,
    }
