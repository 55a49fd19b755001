"""Running a flow from a script, for which Prefect starts a temporary server."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.settings import temporary_settings

from reflectory.workspace import commands

STARTUP_SECONDS = 300  # Prefect's own 20 are too few on a machine that is busy training


@contextmanager
def user_errors() -> Iterator[None]:
    """Turn telemetry off, wait for a slow server, and end on a message where one is enough."""
    with (
        commands.user_errors(),
        temporary_settings(
            set_defaults={"server.ephemeral.startup_timeout_seconds": STARTUP_SECONDS}
        ),
    ):
        yield
