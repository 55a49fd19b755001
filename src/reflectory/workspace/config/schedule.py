"""The `schedule` block of params.yaml."""

from datetime import datetime
from typing import Self
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import model_validator

from reflectory.settings import Settings
from reflectory.workspace.config.params import parse, read_params


class Schedule(Settings):
    """When Prefect runs the recipe, while `reflectory serve` is up."""

    cron: str
    """The times to run at, as a cron line. For example, `0 3 * * *` is every day at 03:00."""
    timezone: str = "UTC"
    """The time zone that the cron line is read in, such as `Europe/Paris`."""

    @model_validator(mode="after")
    def _can_fire(self) -> Self:
        try:
            CronSim(self.cron, datetime.now())
        except CronSimError as error:
            raise ValueError(
                f"'{self.cron}' is not a cron line such as '0 2 * * *': {error}"
            ) from error
        if self.timezone not in available_timezones():
            raise ValueError(f"'{self.timezone}' is not a time zone such as 'Europe/Paris'")
        return self


def read_schedule() -> Schedule | None:
    schedule: Schedule | None = parse(Schedule | None, read_params().get("schedule"), "schedule")
    return schedule
