"""What `reflectory serve` makes of the time that it was down."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from scheduled import serving
from workspaces import small_params, wait_until

pytestmark = pytest.mark.slow


def test_the_addresses_are_printed_once_the_flows_are_deployed_again(small):
    with serving(small) as served:
        served.send("PATCH", f"deployments/{served.deployment()['id']}", {"tags": ["mine"]})
    with small.editing() as params:
        params["schedule"] = {"cron": "0 0 29 2 *"}
    with serving(small) as served:
        deployment = served.deployment()
        assert (deployment["tags"], len(deployment["schedules"])) == (["mine"], 1)


def cut_the_power(served):
    everything = psutil.Process(served.process.pid).children(recursive=True)
    for act in (psutil.Process.suspend, psutil.Process.kill):  # so that none can tidy up
        for process in (psutil.Process(served.process.pid), *everything):
            with suppress(psutil.NoSuchProcess):
                act(process)


def runs_in(served, state):
    query = {"flow_runs": {"state": {"type": {"any_": [state]}}}, "sort": "EXPECTED_START_TIME_ASC"}
    return served.api("flow_runs/filter", query)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_run_that_fell_due_meanwhile_is_marked_as_missed(crashes, small, afresh):
    small.write_params(small_params(10**6))
    with serving(small) as served:
        if crashes:
            begun = served.start(stages=["distill@one-0"])
            wait_until(lambda: small.checkpoints("distill@one-0"))
        due = datetime.now(UTC) + timedelta(seconds=40)
        daily = {"schedule": {"interval": 24 * 3600, "anchor_date": due.isoformat()}}
        served.api(f"deployments/{served.deployment()['id']}/schedules", [daily])
        missed = wait_until(lambda: runs_in(served, "SCHEDULED"), pause=1)[0]
        if crashes:
            cut_the_power(served)
    wait_until(lambda: datetime.now(UTC) > datetime.fromisoformat(missed["expected_start_time"]))

    with serving(small) as served:
        state = served.state(missed["id"])
        assert state["type"] == "CANCELLED" and "was missed" in state["message"]
        assert not crashes or served.state(begun)["type"] == "CRASHED"
        coming = wait_until(lambda: runs_in(served, "SCHEDULED"), pause=1)[0]
        assert datetime.fromisoformat(coming["expected_start_time"]) == due + timedelta(days=1)
        assert not runs_in(served, "RUNNING")


def test_what_was_switched_off_in_the_ui_stays_off(small):
    with small.editing() as params:
        params["schedule"] = {"cron": "0 0 29 2 *"}
    with serving(small) as served:
        recipe, sweep = served.deployment(), served.deployment("sweep")
        schedule = f"deployments/{recipe['id']}/schedules/{recipe['schedules'][0]['id']}"
        assert recipe["schedules"][0]["active"] and not sweep["paused"]
        served.send("PATCH", schedule, {"active": False})
        served.send("POST", f"deployments/{sweep['id']}/pause_deployment")
    with serving(small) as served:
        recipe = served.deployment()
        assert [one["active"] for one in recipe["schedules"]] == [False] and not recipe["paused"]
        assert served.deployment("sweep")["paused"]
        # The first release paused its deployments whenever it ended, and gave them another version.
        served.send("PATCH", f"deployments/{sweep['id']}", {"version": "a1b2"})
    with serving(small) as served:
        assert not served.deployment("sweep")["paused"]
