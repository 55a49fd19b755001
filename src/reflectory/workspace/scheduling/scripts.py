"""Running a flow from a script, for which Prefect starts a temporary server."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.settings import PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS, temporary_settings

from reflectory.workspace import commands

STARTUP_SECONDS = 300  # Prefect's own 20 are too few on a machine that is busy training


@contextmanager
def user_errors() -> Iterator[None]:
    """Turn telemetry off, wait for a slow server, and end on a message where one is enough."""
    patience = {PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: STARTUP_SECONDS}
    with commands.user_errors(), temporary_settings(set_defaults=patience):
        yield
