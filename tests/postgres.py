"""A real PostgreSQL server on loopback, where one is installed."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from workspaces import free_port, wait_until


def programs():
    """Debian keeps them off the path."""
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not any(found):
        pytest.skip("no PostgreSQL server is installed")
    return Path(next(filter(None, found))).resolve().parent


@contextmanager
def database():
    """Yields the address of an empty one."""
    folder, port = programs(), free_port()
    with tempfile.TemporaryDirectory() as data:
        as_user = {"cwd": data, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # as whom it refuses to run
            shutil.chown(data, "nobody")
            as_user["user"] = "nobody"
        fresh = ["--username=ann", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([folder / "initdb", *fresh, data], check=True, **as_user)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        command = [folder / "postgres", "-D", data, "-k", "", "-F", *address]
        with subprocess.Popen(command, **as_user) as server:
            try:
                asking = [folder / "pg_isready", "--quiet", *address]
                wait_until(lambda: subprocess.run(asking).returncode == 0, 60, pause=0.2)
                yield f"postgresql://ann@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)  # which does not wait for clients to leave
