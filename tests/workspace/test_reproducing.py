"""What reruns, what resumes and what survives, under real DVC."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest
import tiny
from workspaces import CHECKOUT, Workspace, small_params, wait_until

from reflectory.engine.loading.pretrained import save_folder
from reflectory.workspace.scaffold import create_workspace

pytestmark = pytest.mark.slow

LONG = 500  # steps: long enough to be interrupted


def test_only_what_an_edit_touches_is_rerun_and_undoing_it_restores(smoke, tmp_path):
    workspace = smoke.copy(tmp_path / "copy")
    with workspace.editing() as params:
        params["students"]["direct"]["training"]["steps"] = 2
        params["checkpoints"]["every_steps"] = 1
    assert workspace.repro() == {"probe@direct", "distill@direct-0", "evaluate@direct-0", "report"}
    lineage = workspace.run("reflectory", "lineage", "direct-0")

    workspace.run("git", "checkout", "params.yaml")
    assert workspace.repro() == set()
    assert workspace.weights("direct-0") == smoke.weights("direct-0")
    assert (
        workspace.run("reflectory", "lineage", "direct-0")
        == smoke.run("reflectory", "lineage", "direct-0")
        != lineage
    )

    with workspace.editing() as params:
        params["mined"]["failures"]["per_problem"] = 1  # changes nothing that is mined
        params["mined"]["lessons"]["analysis"]["sampling"]["max_new_tokens"] = 12
    ran = workspace.repro("distill") - {"plan_students"}
    # Curation checks lengths against the new limit. It drops no row, so nothing else follows.
    assert ran == {"curate", "mine@failures", "mine@lessons", "distill@hindsight-0"}


def test_the_smallest_recipe_runs_and_its_blocks_can_be_added_later(tmp_path):
    create_workspace(tmp_path / "workspace", "minimal")
    workspace = Workspace(tmp_path / "workspace")
    params, model = workspace.root / "params.yaml", json.dumps(small_params()["models"]["tiny"])
    shrunken = re.sub(r"\{hub: .*\}", model, params.read_text()).replace("steps: 12", "steps: 2")
    params.write_text(shrunken)
    page = (CHECKOUT / "docs/how-to/reproducing.md").read_text()
    (workspace.root / "stages/distill.py").write_text(re.search("```python(.*?)```", page, re.S)[1])
    workspace.repro()
    assert workspace.json("records/distill/trained-0.json")["metrics"]["megabytes"] > 0
    assert params.read_text() == shrunken
    rows = workspace.json("reports/summary.json")["results"]
    assert [(row["name"], row.get("method")) for row in rows] == [
        ("small", None),
        ("trained", "grpo"),
    ]
    assert workspace.json("reports/probes/trained.json")["verdict"] == "not_probed"
    assert "cost/tokens/sampled" not in workspace.json("records/probe/trained.json")["metrics"]

    params.write_text(f"{shrunken}teachers: {{}}\nevaluation:\n")
    assert "evaluation" in workspace.run("dvc", "status")
    assert workspace.repro() == set()
    params.write_text(shrunken.replace("probe: false", "probe: {total_rollouts: 8}"))
    assert workspace.repro() == {"probe@trained", "report"}
    assert workspace.json("reports/probes/trained.json")["findings"]


def test_a_trained_student_can_be_decoded_in_another_way(small):
    with small.editing() as params:
        params["models"]["trained"] = {"folder": "models/students/one-0"}
        params["students"]["brief"] = {"start": "trained", "method": "early_stop"}
    assert not {"distill@one-0", "distill@two-0"} & small.repro()
    assert small.weights("brief-0") == small.weights("one-0")
    assert (small.root / "models/students/brief-0/model.safetensors").stat().st_nlink > 1
    rows = {row["name"]: row for row in small.json("reports/summary.json")["results"]}
    assert (rows["trained"]["length"], rows["brief"]["start"]) == (rows["one"]["length"], "trained")

    def reported():
        return {row["name"] for row in small.json("reports/summary.json")["results"]}

    with small.editing() as params:
        params["students"]["one"]["training"]["steps"] = 2
    small.repro()
    assert reported() == {"tiny", "one", "two"}
    assert "once more: trained, brief." in (small.root / "reports/index.html").read_text()
    small.repro()
    assert reported() == rows.keys() and small.weights("brief-0") == small.weights("one-0")
    assert "once more" not in (small.root / "reports/index.html").read_text()


def test_a_reward_that_never_reaches_1_is_reported_by_its_mean(small):
    (small.root / "own.py").write_text(
        "def size(truncated, question):\n    return -len(question)\n"
    )

    def measures(**chosen):
        with small.editing() as params:
            for source in params["data"]["test"].values():
                source["grader"] = {"function": "own.py:size", **chosen}
        small.repro()
        said = small.run("reflectory", "compare", "one", "two", "--json")
        compared, _ = json.JSONDecoder().raw_decode(said)  # notes follow it
        rows = small.json("reports/summary.json")["results"] + compared
        return {row["measure"] for row in rows if row["benchmark"] in params["data"]["test"]}

    assert measures() == {"score"}
    assert measures(measure="accuracy") == {"accuracy"}


def test_a_new_seed_runs_its_own_stages_and_cleaning_removes_them_again(small):
    with small.editing() as params:
        params["seeds"].append(5)
    new = {f"{stage}@{arm}-5" for stage in ("distill", "evaluate") for arm in ("one", "two")}
    assert small.repro() == {*new, "plan_students", "report"}
    assert small.json("reports/summary.json")["results"][1]["seeds"] == 2

    small.run("git", "checkout", "params.yaml")
    small.repro()
    assert small.json("reports/summary.json")["results"][1]["seeds"] == 1
    for folder in (".checkpoints/distill@one-0/stale", "models/students/mine"):
        (small.root / folder).mkdir(parents=True)
    (small.root / "models/students/one-5/notes.txt").write_text("mine")
    weights, cached = small.weights("one-5"), {*small.root.glob(".dvc/cache/files/*/*/*")}
    foreseen = small.run("reflectory", "clean", "--dry-run")
    assert "Would remove models/students/one-5\n" in foreseen
    assert "Would remove from DVC's cache: models/students/one-5 of 20" in foreseen
    assert (small.root / "models/students/one-5").exists() and all(map(Path.exists, cached))
    done = small.run("reflectory", "clean").replace("Removing", "Would remove")
    assert done.replace("Moving", "Would move").startswith(foreseen)
    assert (small.root / "kept/models/students/one-5/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in small.root.glob("models/students/*")) == [
        "mine",
        "one-0",
        "two-0",
    ]
    assert not list(small.root.glob(".checkpoints/*/*"))
    assert weights not in [file.read_bytes() for file in cached if file.exists()]
    assert "Would" not in small.run("reflectory", "clean", "--dry-run")
    assert small.repro() <= {"report"}


def test_one_stage_makes_an_arms_repeats_and_claims_are_written_from_them(small, finished_small):
    claim = {"says": "a | b", "benchmark": "arithmetic", "beats": ["tiny"], "control": "two"}
    with small.editing() as params:
        params["students"]["one"]["repeats"] = 3
        params["claims"] = {"one": claim | {"control_has": "a lower rate"}}
    assert "dvc repro" in small.refused("reflectory", "claims")
    assert small.repro() == {"probe@one", "distill@one-0", "evaluate@one-0", "report"}
    row = small.json("reports/summary.json")["results"][1]
    assert (row["seeds"], row["runs"]) == (3, ["one-0", "one-0/repeat-1", "one-0/repeat-2"])
    assert len({small.weights(run) for run in row["runs"]}) == 3
    assert small.weights("one-0") == finished_small.weights("one-0")
    assert "one-0/repeat-2" in small.run("reflectory", "compare", "one-0/repeat-2", "two")
    assert "seed noise" not in small.run("reflectory", "compare", "one-0", "tiny")

    (notes := small.root / "notes.md").write_text("<!-- claims: workspace -->\nold\n<!-- end -->\n")
    small.run("reflectory", "claims", "--into", "notes.md")
    assert "\n| `sft` | a \\| b | `one`: " in notes.read_text() and "old" not in notes.read_text()
    notes.write_text("<!-- results -->\n<!-- end -->\n")
    small.run("reflectory", "claims", "--results", "--into", "notes.md")
    [row] = [line for line in notes.read_text().splitlines() if line.endswith("| `workspace` |")]
    assert row.startswith("| `sft` | `one`: ") and "with 3 seeds" in row


def test_library_code_makes_its_own_stages_stale(small, tmp_path):
    library = tmp_path / "library"
    shutil.copytree(CHECKOUT / "src", library)
    small.environment["PYTHONPATH"] = str(library)
    assert small.repro() == set()
    for file, stale in {
        "evaluation/report/report.html": {"report"},
        "evaluation/probes/probe.py": {"probe@one", "probe@two"},
    }.items():
        with (library / "reflectory" / file).open("a") as source:
            source.write("\nCHANGED = 1\n")
        assert small.repro() == stale
    for file in library.glob("reflectory/**/*.py"):
        file.write_text(f"# A comment.\n{file.read_text()}")
    assert small.repro() == set()


def test_harmless_edits_retrain_nothing_and_an_edited_helper_regrades(small):
    def write(remark, right):
        (small.root / "lib").mkdir(exist_ok=True)
        (small.root / "lib/rule.py").write_text(f"RIGHT = {right}")
        (small.root / "own.py").write_text(
            f"import importlib, sys  # {remark}\ndef f(response):\n    '{remark}'\n"
            "    sys.path.append('lib')\n    return importlib.import_module('rule').RIGHT\n"
        )

    write("first", 0)
    with small.editing() as params:
        params["data"]["test"]["arithmetic"]["grader"] = "own.py:f"
    assert "distill@one-0" not in small.repro()
    write("second", 0)
    with small.editing() as params:
        params["students"]["one"]["compute"] = {"activation_checkpointing": True}
        params["students"]["one"]["training"]["micro_batch_tokens"] = 64
    assert small.repro() == {"report"}
    write("second", 1)
    assert "evaluate_start@tiny" in small.repro("evaluate_start")


def test_files_saved_among_the_outputs_survive(small):
    staying = ["models/students/one-0/model-q4.gguf", "models/start/tiny/my [notes]/a*.json"]
    moved = ["data/curated/test/mine.parquet", "models/students/two-0/config.json"]
    config = (small.root / moved[1]).read_bytes()
    (small.root / moved[1]).unlink()
    for name in staying + moved:
        (small.root / name).parent.mkdir(exist_ok=True)
        (small.root / name).write_text(name)
    assert small.repro() == set()
    assert [(small.root / name).read_text() for name in staying] == staying
    assert (small.root / moved[1]).read_bytes() == config and not (small.root / moved[0]).exists()

    (small.root / (late := "models/students/one-0/late.txt")).write_text(late)
    small.write_params(small_params(4))
    assert small.repro("distill@one-0") == {"distill@one-0"}
    names = [*staying, *moved, late]
    assert [(small.root / "kept" / name).read_text() for name in names] == names
    assert "kept" not in small.run("git", "status", "--short")


def test_the_smoke_recipe_killed_in_training_ends_with_the_same_weights(smoke, tmp_path):
    workspace = Workspace.create(tmp_path / "killed")
    with workspace.started("dvc", "repro") as dvc:
        wait_until(lambda: len(workspace.checkpoints("distill@hindsight-0")) > 1, 900)
        os.killpg(dvc.pid, signal.SIGKILL)
    wait_until(lambda: not workspace.processes())
    assert workspace.mlflow()[1]["distill@hindsight-0"].info.status == "KILLED"
    workspace.run("reflectory", "clean")  # must spare a checkpoint that can be resumed
    workspace.repro()
    assert workspace.json("models/students/hindsight-0/training.json")["resumed_from"] > 0
    for arm in ("direct", "reflective", "hindsight"):
        assert workspace.weights(f"{arm}-0") == smoke.weights(f"{arm}-0")


def test_a_stage_saves_when_dvc_dies_and_only_a_longer_run_goes_on_from_there(small, afresh):
    small.write_params(small_params(LONG))
    with small.started("dvc", "repro", "distill@one-0") as dvc:
        wait_until(lambda: small.checkpoints("distill@one-0"))
        dvc.kill()
        wait_until(lambda: not small.processes())
    assert "Stopped on request" in small.log("dvc").read_text()

    def resumed_from(steps):
        small.write_params(small_params(steps))
        small.repro("distill@one-0")
        return small.json("models/students/one-0/training.json")["resumed_from"]

    assert resumed_from(LONG + 1) > 0
    assert resumed_from(LONG) == 0


def test_a_kill_after_training_and_before_dvc_has_the_result_loses_nothing(small, afresh):
    small.write_params(small_params(9))
    with socket.create_server(("127.0.0.1", 0)) as silent:  # which holds the stage at its end
        small.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with small.started("dvc", "repro", "distill@one-0") as dvc:
            wait_until(lambda: list(small.root.glob(".checkpoints/*/*/finished")), pause=0.01)
            os.killpg(dvc.pid, signal.SIGKILL)
        del small.environment["MLFLOW_TRACKING_URI"]
    small.repro("evaluate@one-0")
    assert small.json("models/students/one-0/training.json")["resumed_from"] == 9


@pytest.mark.parametrize("edited", ["students.one", "stages/distill.py"])
def test_an_edit_during_a_stage_is_caught(edited, small, afresh):
    small.write_params(small_params(LONG))
    with small.started("dvc", "repro", "distill@one-0") as dvc:
        wait_until(lambda: small.checkpoints("distill@one-0"))
        if edited == "students.one":
            small.write_params(small_params(2))
        else:
            with (small.root / edited).open("a") as script:
                script.write("CHANGED = 1\n")
        assert dvc.wait() != 0
    assert f"{edited} changed while distill@one-0 ran" in small.log("dvc").read_text()
    assert small.repro("distill@one-0") == {"distill@one-0"}
    assert small.json("models/students/one-0/training.json")["resumed_from"] == 0


def test_dvcs_own_commands_work(small, tmp_path):
    small.environment |= {
        f"GIT_{role}_{part}": "test"
        for role in ("AUTHOR", "COMMITTER")
        for part in ("NAME", "EMAIL")
    }
    small.run("dvc", "remote", "add", "-d", "store", tmp_path / "remote")
    small.run("git", "commit", "-am", "Add a remote")
    small.run("dvc", "push")
    small.run("git", "clone", ".", tmp_path / "clone")
    clone = Workspace(tmp_path / "clone")
    clone.run("dvc", "pull")
    assert clone.repro() == set()
    assert clone.weights("one-0") == small.weights("one-0")
    clone.run("reflectory", "sync")
    assert "test/arithmetic/accuracy" in clone.mlflow()[1]["distill@one-0"].data.metrics

    small.run("dvc", "exp", "run", "-n", "longer", "-S", "students.one.training.steps=150")
    assert "longer" in small.run("dvc", "exp", "show", "--csv")
    assert json.loads(small.run("dvc", "metrics", "diff", "--json"))[
        "reports/metrics.json"
    ].keys() >= {"one.arithmetic.truncated"}
    without_cautions = "reflectory compare one one@HEAD --json 2>/dev/null"
    [pair] = json.loads(small.run("sh", "-c", without_cautions))
    assert (pair["second"], pair["problems"]) == ("one@HEAD", 40)
    assert "Cannot read" in small.refused("reflectory", "compare", "one", "one@nowhere")
    small.run("dvc", "plots", "show")
    page = (small.root / "dvc_plots/index.html").read_text()
    assert "Training curves" in page and "one on arithmetic" in page

    small.run("dvc", "exp", "run", "--temp", "-S", "students.two.training.steps=7")
    assert small.mlflow()[1]["distill@two-0"].data.params["training.steps"] == "7"


def test_a_server_that_never_answers_delays_nothing_and_gets_the_runs_later(small):
    small.write_params(small_params(4))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        small.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "reflectory sync" in small.run("dvc", "repro", "distill@one-0")
    assert small.json("records/distill/one-0.json")["metrics"]["cost/seconds"] < 30
    assert "MLflow" in small.refused("reflectory", "sync")
    del small.environment["MLFLOW_TRACKING_URI"]
    for _ in range(2):
        small.run("reflectory", "sync")
    client, runs = small.mlflow()
    assert len(client.get_metric_history(runs["distill@one-0"].info.run_id, "loss")) == 4


def test_a_recipe_may_only_evaluate_and_follows_the_users_files(tmp_path):
    params = small_params() | {"students": {}, "teachers": {"pair": {"before": "a", "after": "b"}}}
    params |= {
        "data": {"test": {"exam": {"file": "my exam.jsonl"}}},
        "models": {n: {"folder": n} for n in "ab"},
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    assert "there is no file 'my exam.jsonl'" in workspace.refused("dvc", "repro")
    (workspace.root / "my exam.jsonl").write_text('{"question": "One?", "answer": 1}')
    for seed, name in enumerate("ab"):
        save_folder(tiny.network(seed=seed), tiny.shared_tokenizer(), workspace.root / name)
    workspace.repro()
    assert [row["name"] for row in workspace.json("reports/summary.json")["results"]] == [
        "a",
        "b",
        "pair",
    ]
    save_folder(tiny.network(seed=2), tiny.shared_tokenizer(), workspace.root / "b")
    assert {s for s in workspace.repro() if "@" in s} == {
        "prepare@b",
        "teach@pair",
        "evaluate_start@b",
    }
    (workspace.root / "my exam.jsonl").write_text('{"question": "Two?", "answer": 2}')
    assert {"curate", "evaluate_start@a"} < workspace.repro()
