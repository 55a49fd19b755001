"""A workspace's real Prefect and MLflow servers."""

from contextlib import contextmanager

import httpx
from workspaces import free_port, wait_until


class Served:
    def __init__(self, workspace, process, prefect_port, mlflow_port):
        self.workspace, self.process = workspace, process
        self.prefect, self.mlflow = (
            f"http://127.0.0.1:{port}" for port in (prefect_port, mlflow_port)
        )

    def api(self, path, body=None):
        return self.send("GET" if body is None else "POST", path, body).json()

    def send(self, method, path, body=None):
        reply = httpx.request(
            method, f"{self.prefect}/api/{path}", json=body, timeout=60, trust_env=False
        )
        return reply.raise_for_status()

    def deployment(self, name="recipe"):
        return self.api(f"deployments/name/{name}/{name}")

    def state(self, run):
        return self.api(f"flow_runs/{run}")["state"]

    def run(self, name="recipe", /, **parameters):
        """Run a deployment to its end, and return its id and last state."""
        return (run := self.start(name, **parameters)), self.ending(run)

    def start(self, name="recipe", /, **parameters):
        address = f"deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.api(address, {"parameters": parameters})["id"]

    def ending(self, run):
        final = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        wait_until(lambda: self.state(run)["type"] in final, 900, pause=1)
        return self.state(run)

    def logs(self, **filters):
        wanted = {key: {"any_": [value]} for key, value in filters.items()}
        return self.api("logs/filter", {"logs": wanted})

    def tasks(self, run):
        def settled():
            found = self.api("task_runs/filter", {"flow_runs": {"id": {"any_": [run]}}})
            return all(task["state_type"] != "RUNNING" for task in found) and found

        return {task["name"]: task for task in wait_until(settled, pause=1)}


@contextmanager
def serving(workspace):
    ports = free_port(), free_port()
    command = (
        "reflectory",
        "serve",
        "--prefect-port",
        str(ports[0]),
        "--mlflow-port",
        str(ports[1]),
    )
    with workspace.started(*command) as process:
        log = workspace.log("reflectory")
        wait_until(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
        served = Served(workspace, process, *ports)
        assert served.prefect in log.read_text() and served.mlflow in log.read_text()
        assert "/runs?workflowType=machine_learning" in log.read_text()  # and not the traces
        yield served
    wait_until(lambda: not workspace.processes(), 60)
