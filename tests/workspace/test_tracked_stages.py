"""What MLflow shows after real stages have failed, resumed or come back from DVC's cache."""

import os
import signal

import pytest
from workspaces import Workspace, small_params, wait_until

SCORES = "test/", "drift/"


def scores(run):
    return {name: value for name, value in run.data.metrics.items() if name.startswith(SCORES)}


@pytest.mark.slow
def test_scores_follow_an_edit_and_its_undoing(small):
    for samples, largest in ((1, "pass_at_1"), (4, "pass_at_4")):
        with small.editing() as params:
            params["evaluation"]["samples"] = samples
        assert bool(small.repro()) == (samples == 1)  # the other comes from the cache
        client, runs = small.mlflow()
        current = small.json("records/evaluate/one-0.json")["metrics"]
        shown = scores(run := runs["distill@one-0"])
        assert max(name for name in shown if "pass_at" in name).endswith(largest)
        assert shown == {name: current[name] for name in current if name.startswith(SCORES)}
        model = client.get_logged_model(run.outputs.model_outputs[0].model_id)
        assert sorted((metric.key, metric.value) for metric in model.metrics) == sorted(
            shown.items()
        )


@pytest.mark.slow
def test_the_error_of_a_failed_stage_holds_no_key(tmp_path):
    workspace = Workspace.create(tmp_path / "w", small_params(), ANY_KEY="sk-Qx7/Zr2+Lm9vT4bN")
    (workspace.root / "stages/curate.py").write_text(
        "import os\n"
        "from reflectory.stages import running_stage\n"
        "with running_stage():\n"
        "    raise ValueError('Refused ' + os.environ['ANY_KEY'].replace('/', '%2F'))\n"
    )
    workspace.run("dvc", "repro", "curate", ok=False)
    run = workspace.mlflow()[1]["curate"]
    assert (run.info.status, run.data.tags["error"]) == ("FAILED", "Refused [key]")


@pytest.mark.slow
def test_the_cure_for_running_out_of_memory_resumes_the_run(tmp_path):
    workspace = Workspace.create(tmp_path / "w", small_params(steps=60))
    with workspace.started("dvc", "repro", "distill@one-0") as dvc:
        wait_until(lambda: workspace.checkpoints("distill@one-0"), 900)
        os.killpg(dvc.pid, signal.SIGKILL)
    wait_until(lambda: not workspace.processes())
    with workspace.editing() as params:
        params["students"]["one"]["compute"] = {"activation_checkpointing": True}
        params["students"]["one"]["training"] |= {"micro_batch_tokens": 128, "batch_rows": 2}
    workspace.repro("distill@one-0")
    run = workspace.mlflow()[1]["distill@one-0"]
    assert run.data.metrics["resumed_from"] > 0
    assert run.data.params["training.micro_batch_tokens"] == "128"
    history = workspace.json("records/distill/one-0.json")["history"]
    assert run.data.metrics["cost/seconds"] == pytest.approx(sum(s["seconds"] for s in history))
