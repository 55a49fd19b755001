"""The flows, against real Prefect and MLflow servers."""

import logging
import os
import re
import shutil
import threading
from datetime import UTC, datetime
from itertools import combinations, pairwise
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from scheduled import serving
from workspaces import Workspace, small_params, wait_until

from reflectory.workspace.scheduling.devices import reserved_gpus

pytestmark = pytest.mark.slow

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "XDG_CACHE_HOME")


@pytest.fixture(scope="module")
def server(finished_small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    environment = {"CUDA_VISIBLE_DEVICES": "0,1", "XDG_CACHE_HOME": str(folder)}
    with serving(finished_small.copy(folder / "workspace", **environment)) as served:
        yield served


@pytest.fixture
def served(server):
    server.workspace.write_params(small_params())
    return server


def at_once(records):
    pairs = combinations(records, 2)
    return [(a, b) for a, b in pairs if a["started"] < b["ended"] and b["started"] < a["ended"]]


def test_servers_listen_on_loopback_only(served):
    children = psutil.Process(served.process.pid).children(recursive=True)
    listening = [c for child in children for c in child.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_in_a_browser_a_registered_model_keeps_its_weights(served, page, tmp_path):
    served.workspace.run("reflectory", "sync")  # the copy began with an empty store
    [logged] = served.workspace.mlflow()[1]["distill@one-0"].outputs.model_outputs
    page.goto(f"{served.mlflow}/#/experiments/1/models/{logged.model_id}")
    page.get_by_role("button", name="Register model").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("combobox").click()
    page.get_by_text("Create New Model").last.click()
    dialog.get_by_placeholder("Input a model name").fill("clicked")
    with page.expect_response("**/model-versions/create") as created:
        dialog.get_by_role("button", name="Register", exact=True).click()
    assert created.value.ok, created.value.text()
    served.workspace.run("reflectory", "fetch", "models:/clicked/1", tmp_path / "fetched")
    weights = (tmp_path / "fetched/model.safetensors").read_bytes()
    assert weights == served.workspace.weights("one-0")


def test_stale_stages_run_side_by_side_and_current_ones_are_skipped(served, finished_small):
    with served.workspace.editing() as params:
        params["seeds"] = [0, 1]
    run, state = served.run()
    tasks = served.tasks(run)
    assert state["type"] == "COMPLETED"
    ran = {name for name, task in tasks.items() if task["state_name"] == "Ran"}
    assert ran == {
        "inputs",
        "plan_students",
        "report",
        "track",
        *(f"{stage}@{arm}-1" for stage in ("distill", "evaluate") for arm in ("one", "two")),
    }
    assert tasks["distill@one-0"]["state_name"] == "Current"

    records = [
        served.workspace.json(f"records/{name.replace('@', '/')}.json")
        for name in ran
        if "@" in name
    ]
    assert (together := at_once(records))
    assert all({a["tags"]["gpus"], b["tags"]["gpus"]} == {"0", "1"} for a, b in together)

    for name, words in {"report": "one (sft)", "distill@one-1": "Training sft: step "}.items():
        assert any(words in log["message"] for log in served.logs(task_run_id=tasks[name]["id"]))
    [table] = served.api("artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run]}}})
    assert "Accuracy" in table["data"] and table["description"].startswith("Best arm: ")
    assert served.workspace.repro() == set()


def test_a_failing_stage_is_retried_and_fails_the_flow_but_not_its_siblings(served):
    with served.workspace.editing() as params:
        params["students"]["one"]["training"]["learning_rate"] = 1e30
    run, state = served.run(stages=["evaluate@one-0", "evaluate@two-0"], parallel=1)
    tasks = served.tasks(run)
    times = sorted((task["start_time"], task["end_time"]) for task in tasks.values())
    assert all(end <= start for (_, end), (start, _) in pairwise(times))  # none ran while it waited
    assert state["type"] == "FAILED" and "distill@one-0" in state["message"]
    assert tasks["distill@one-0"]["run_count"] == 2
    assert "diverged" in tasks["distill@one-0"]["state"]["message"]
    assert tasks["evaluate@two-0"]["state_type"] == "COMPLETED"
    assert "report" not in tasks


def test_a_mistake_in_params_is_the_runs_own_message(served):
    with served.workspace.editing() as params:
        params["students"]["one"]["method"] = "stf"
    run, state = served.run()
    assert state["type"] == "FAILED" and "students.one" in state["message"]
    assert "'sft'" in state["message"]
    assert {name: task["run_count"] for name, task in served.tasks(run).items()} == {"inputs": 1}
    logs = served.logs(flow_run_id=run)
    assert not any("Traceback" in log["message"] for log in logs)
    assert sum(log["level"] >= logging.ERROR for log in logs) <= 4


@pytest.mark.parametrize("flow", [["flows/recipe.py"], ["flows/sweep.py", '{"seeds": [[1]]}']])
def test_a_terminated_flow_takes_its_temporary_server_with_it(flow, small, tmp_path):
    small.environment["PREFECT_HOME"] = str(tmp_path / "prefect")
    with small.started("python", *flow) as process:
        wait_until(lambda: "Task run" in small.log("python").read_text())
        assert any("uvicorn" in command for command in small.processes())
        process.terminate()
        assert process.wait(120) == 143
        wait_until(lambda: not small.processes(), 60)


def test_a_sweep_reuses_shared_stages_and_leaves_the_workspace_alone(served):
    workspace = served.workspace
    workspace.repro()
    before = [
        (workspace.root / name).read_bytes()
        for name in ("params.yaml", "dvc.lock", "reports/summary.json")
    ]
    assert served.run("sweep", grid={"students.one.trainig.steps": [5]})[1]["type"] == "FAILED"
    assert (
        served.run("sweep", grid={"students.one.training.steps": [5, 6]}, name="steps")[1]["type"]
        == "COMPLETED"
    )
    assert before == [
        (workspace.root / name).read_bytes()
        for name in ("params.yaml", "dvc.lock", "reports/summary.json")
    ]
    rows = [
        row
        for row in workspace.json("sweeps/steps/summary.json")["results"]
        if row["name"] == "one"
    ]
    assert [row["overrides"]["students.one.training.steps"] for row in rows] == [5, 6]
    point = Workspace(workspace.root / "sweeps/steps" / rows[1]["point"])
    assert len(point.json("models/students/one-0/training.json")["history"]) == 6
    assert point.json("records/distill/two-0.json") == workspace.json("records/distill/two-0.json")
    assert workspace.mlflow()[1]["distill@one-0"].data.params["training.steps"] == "6"
    point.run("reflectory", "register", "one-0", "--name", "winner")
    workspace.run("reflectory", "fetch", "models:/winner/1", "fetched")
    assert (workspace.root / "fetched/model.safetensors").read_bytes() == point.weights("one-0")
    shutil.rmtree(workspace.root / "fetched")
    workspace.run("reflectory", "clean")
    assert (point.root / "models/students/one-0/model.safetensors").stat().st_nlink == 3


def test_a_scheduled_sweep_keeps_its_grid_when_it_is_deployed_again(served):
    grid, before = {"grid": {"seeds": [[3]]}}, served.deployment("sweep")
    address = f"{served.prefect}/api/deployments/{before['id']}"
    httpx.patch(address, json={"parameters": grid}, trust_env=False).raise_for_status()
    yearly = {"schedule": {"cron": "0 0 29 2 *"}, "parameters": grid, "active": False}
    served.api(f"deployments/{before['id']}/schedules", [yearly])
    asking = Workspace(served.workspace.root, PREFECT_API_URL=f"{served.prefect}/api")
    asking.environment["PYTHONPATH"] = "flows"
    deploy = "run_sweep.to_deployment('sweep', **_set_in_the_ui('sweep')).apply()"
    helper = "from reflectory.workspace.scheduling.deployments import _set_in_the_ui"
    asking.run("python", "-c", f"from deployments import *; {helper}; {deploy}")
    after = served.deployment("sweep")
    assert after["parameters"] == after["schedules"][0]["parameters"] == grid


def test_another_workspaces_flow_never_gets_the_same_gpu(served, finished_small, tmp_path):
    shared = {key: served.workspace.environment[key] for key in GPU_VARIABLES}
    other = finished_small.copy(tmp_path / "other", **shared, PREFECT_HOME=str(tmp_path / "home"))
    stages, both = ["distill@one-5", "distill@two-5"], (served.workspace, other)
    for workspace in both:
        workspace.write_params(small_params(40) | {"seeds": [5]})
    script = f"from flows.recipe import *\nwith user_errors(): run_recipe({stages})"
    with other.started("python", "-c", script) as flow:
        assert served.run(stages=stages)[1]["type"] == "COMPLETED"
        assert flow.wait(600) == 0
    records = [w.json(f"records/{name.replace('@', '/')}.json") for w in both for name in stages]
    assert {record["tags"]["gpus"] for record in records} == {"0", "1"}
    assert all(a["tags"]["gpus"] != b["tags"]["gpus"] for a, b in at_once(records))


def test_a_stage_is_no_task_while_another_flow_holds_the_gpus(served, monkeypatch):
    for key in GPU_VARIABLES:
        monkeypatch.setenv(key, served.workspace.environment[key])
    with reserved_gpus(2, threading.Event()):
        run = served.start(stages=["prepare@tiny"])
        wait_until(lambda: "curate" in served.tasks(run), pause=1)
        wait_until(lambda: "waits for a free GPU" in str(served.logs(flow_run_id=run)), pause=1)
        assert served.tasks(run).keys() == {"inputs", "curate"}
        freed = datetime.now(UTC)
    assert served.ending(run)["type"] == "COMPLETED"
    assert datetime.fromisoformat(served.tasks(run)["prepare@tiny"]["start_time"]) > freed


def screenshot(page, name):
    if folder := os.environ.get("REFLECTORY_SCREENSHOTS"):
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(folder) / f"{name}.png")


def test_in_a_browser_a_run_is_started_scheduled_and_cancelled_and_arms_are_compared(served, page):
    workspace, deployment = served.workspace, served.deployment()["id"]
    deployment_page = f"{served.prefect}/deployments/deployment/{deployment}"

    def button(name):
        return page.get_by_role("button", name=name, exact=True)

    def newest_run(**filters):
        query = {"flow_runs": filters, "sort": "EXPECTED_START_TIME_DESC", "limit": 1}
        return wait_until(lambda: served.api("flow_runs/filter", query), pause=1)[0]

    params = small_params(12)
    params["students"]["two"]["training"]["steps"] = 12  # so that both arms run under this server
    workspace.write_params(params)
    page.goto(deployment_page)
    button("Run").click()
    page.get_by_text("Custom run").click()
    page.get_by_role("textbox").first.fill("by-hand")
    page.get_by_role("spinbutton").first.fill("3")
    screenshot(page, "form")
    with page.expect_response("**/create_flow_run") as submitted:
        button("Submit").click()
    assert submitted.value.ok, submitted.value.text()
    run = newest_run(name={"any_": ["by-hand"]})
    assert run["parameters"]["parallel"] == 3
    assert served.ending(run["id"])["type"] == "COMPLETED"
    page.goto(f"{served.prefect}/runs/flow-run/{run['id']}")
    expect(page.get_by_text("Running stage 'inputs'").first).to_be_visible()
    screenshot(page, "logs")
    [table] = served.api("artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}})
    page.goto(f"{served.prefect}/artifacts/artifact/{table['id']}")
    expect(page.get_by_text("sft", exact=True).first).to_be_visible()
    screenshot(page, "results")

    shutil.rmtree(workspace.root / ".checkpoints")  # so that the next one is the long run's
    workspace.write_params(small_params(10**6))
    page.goto(deployment_page)
    for name in ("Schedule", "Cron", "Save"):  # the form starts at every minute
        button(name).click()
    run = newest_run(state={"type": {"any_": ["RUNNING"]}})
    assert run["auto_scheduled"]
    served.api(f"deployments/{deployment}/pause_deployment", {})
    wait_until(lambda: workspace.checkpoints("distill@one-0"))
    page.goto(f"{served.prefect}/runs/flow-run/{run['id']}")
    button("Cancel").click()
    button("Confirm").click()
    assert served.ending(run["id"])["type"] == "CANCELLED"
    wait_until(lambda: not workspace.processes("stages/") + workspace.processes("dvc"), 60)
    assert "FAILED" not in {task["state_type"] for task in served.tasks(run["id"]).values()}
    page.reload()
    expect(page.get_by_text("Cancelled").first).to_be_visible()
    screenshot(page, "cancelled")

    finished = quote("attributes.status = 'FINISHED' and tags.stage = 'distill'")
    [printed] = re.findall(rf"{served.mlflow}\S*", workspace.log("reflectory").read_text())[:1]
    page.goto(printed)
    expect(page.get_by_role("row").filter(has_text="@").first).to_be_visible()  # a stage's run
    page.goto("about:blank")
    page.goto(f"{printed}&searchFilter={finished}")
    for arm in ("one", "two"):
        row = page.get_by_role("row").filter(has_text=f"distill@{arm}-0").first
        row.get_by_role("checkbox").first.check()
    screenshot(page, "runs")
    button("Compare").click()
    expect(page.get_by_role("row", name="training.learning_rate")).to_contain_text("0.003")

    def metric(name):
        """The list of metrics draws only its visible rows, so this scrolls down to it."""
        link = page.get_by_role("link", name=name, exact=True)
        last = page.locator("a[href*=metric]").last
        wait_until(lambda: link.count() or last.evaluate("a => a.scrollIntoView()"), 60, pause=1)
        return link

    curve = metric("loss").get_attribute("href")
    expect(metric("test/arithmetic/accuracy")).to_be_attached()
    screenshot(page, "comparison")
    page.goto(f"{served.mlflow}/{curve}")
    for arm in ("one", "two"):
        expect(page.get_by_text(f"distill@{arm}-0 (loss)").first).to_be_visible()
    screenshot(page, "curves")
