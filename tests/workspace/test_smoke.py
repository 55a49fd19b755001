"""The smoke recipe under real DVC and MLflow."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from transformers import AutoModelForCausalLM, AutoTokenizer

from reflectory.workspace.dvc_repo import dvc_hash

ARMS = {"direct": "direct_opd", "reflective": "reflect_rl", "hindsight": "seed"}


def test_every_kind_of_stage_ran_and_a_second_run_does_nothing(smoke):
    kinds = {stage.partition("@")[0] for stage in smoke.stages_run}
    others = {"inputs", "track", "plan_audit", "audit"}  # test_audit_stages.py has the last two
    assert kinds == YAML().load(smoke.root / "dvc.yaml")["stages"].keys() - others
    assert smoke.repro() == set()
    assert smoke.run("git", "status", "--short").split() == ["??", "dvc.lock"]


def test_the_summary_has_a_row_for_every_model(smoke):
    rows = {row["name"]: row for row in smoke.json("reports/summary.json")["results"]}
    assert {name: row.get("method") for name, row in rows.items()} == {
        "tiny": None,
        "weak": "grpo",
        **ARMS,
    }
    for row in rows.values():
        assert 0 <= row["low"] <= row["accuracy"] <= row["high"] <= 1
        assert (row["benchmark"], row["seeds"]) == ("arithmetic", 1)
    for arm in ARMS:
        row = rows[arm]
        assert row["gain"] == pytest.approx(row["accuracy"] - rows[row["start"]]["accuracy"])
        assert row["gain_low"] < row["gain"] < row["gain_high"]
        assert row["over_rival_low"] < row["over_rival"] <= row["gain"]
        assert 0 < row["drift"]["value"] < row["drift"]["high"]
    assert rows["tiny"]["rival"]["validation"].keys() == {
        "examples",
        "brief",
        "brief_with_examples",
        "working",
    }
    assert "rival" not in rows["weak"] and "drift" not in rows["tiny"]
    # One start wrote its replies to the ordinary prompts once, for four trained models.
    assert len([*smoke.root.glob(".reflectory/drift/*")]) == 1
    printed = smoke.run("reflectory", "results")
    assert "Over best prompt" in printed and "Of tiny's rival prompts" in printed
    assert all(f"{arm} ({method})" in printed for arm, method in ARMS.items())
    assert printed.rstrip().endswith("reports/index.html")


def test_each_method_had_its_signal(smoke):
    def total(arm, metric):
        history = smoke.json(f"models/students/{arm}-0/training.json")["history"]
        return sum(abs(step.get(metric, 0)) for step in history)

    assert total("direct", "expected_shift") > 0
    assert total("reflective", "reflective_share") > 0
    assert total("hindsight", "loss/hindsight") > 0
    page = (smoke.root / "reports/index.html").read_text()
    assert "<td>reflection advantage" in page
    assert "Private context (policy)" in page and "Private context (hindsight)" in page


def test_the_probe_command_gives_the_stages_findings(smoke):
    printed = smoke.run("reflectory", "probe", "direct")
    assert f"direct: {smoke.json('reports/probes/direct.json')['advice']}" in printed
    assert "  overlap/weak: " in printed and "Running stage 'distill" not in printed
    assert "Its pilot of " in printed and not [*smoke.root.glob(".checkpoints/probe*")]
    assert "Did you mean 'direct'" in smoke.refused("reflectory", "probe", "driect")
    assert " of 3 arms" in smoke.run("reflectory", "probe-score")


def test_an_arm_chats_beside_its_start(smoke):
    asked = "Ben has 3 coins and finds 4 more. How many coins does Ben have now?"
    printed = smoke.run("sh", "-c", f"echo {asked!r} | reflectory chat direct --max-new-tokens 40")
    replies = printed.partition("direct: ")[2].split("\nits start: ")
    assert len(replies) == 2 and all("The answer is" in reply for reply in replies)


def test_a_student_loads_with_plain_transformers(smoke):
    folder = smoke.root / "models/students/direct-0"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = [
        {
            "role": "user",
            "content": "Ben has 3 coins and finds 4 more. How many coins does Ben have now?",
        }
    ]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    reply = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=40)
    assert "The answer is" in tokenizer.decode(reply[0])
    assert smoke.json(folder / "training.json")["resumed_from"] == 0


def test_every_stage_is_a_run_and_an_arms_run_has_all_that_is_needed_to_compare_it(smoke):
    client, runs = smoke.mlflow()
    assert runs.keys() == {stage for stage in smoke.stages_run if not stage.startswith("plan")}
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    run = runs["distill@direct-0"]
    assert run.data.params["method.name"] == "direct_opd"
    assert run.data.params["method.top_k"] == "auto"
    assert [m.step for m in client.get_metric_history(run.info.run_id, "loss")] == list(
        range(1, 25)
    )
    for cost in ("seconds", "peak_memory_gb", "tokens/sampled", "tokens/scored", "tokens/trained"):
        assert run.data.metrics[f"cost/{cost}"] > 0
    rows = smoke.json("reports/summary.json")["results"]
    cost = next(row["cost"] for row in rows if row["name"] == "direct")
    assert 0 < cost["flops"] < cost["flops_shared"] < cost["flops_charged"]
    assert all(run.data.metrics[f"cost/{key}"] == cost[key] for key in ("flops", "flops_charged"))
    assert runs["trace@attempts"].data.metrics["cost/flops"] > 0
    assert (
        run.data.metrics["test/arithmetic/pass_at_4"]
        == runs["evaluate@direct-0"].data.metrics["test/arithmetic/pass_at_4"]
    )
    report = runs["report"].data
    assert run.data.metrics["drift/kl"] == report.metrics["direct/arithmetic/drift"]
    assert report.metrics["direct/arithmetic/over_rival_low"] < 0
    assert "test/arithmetic/rival/accuracy" in runs["prepare@tiny"].data.metrics
    assert report.tags["mlflow.note.content"].startswith("With one seed")
    assert run.data.tags["code.git"] and run.data.tags["code.hash"]


def test_data_and_models_are_tracked_by_dvcs_hashes_with_no_copy(smoke):
    client, runs = smoke.mlflow()
    stages = YAML().load(smoke.root / "dvc.lock")["stages"].values()
    hashes = {out["path"]: out["md5"] for stage in stages for out in stage.get("outs", ())}
    run = runs["distill@reflective-0"]
    datasets = {used.dataset.name: used.dataset.digest for used in run.inputs.dataset_inputs}
    models = [
        client.get_logged_model(m.model_id).tags
        for m in [*run.inputs.model_inputs, *run.outputs.model_outputs]
    ]
    tracked = datasets | {tags["dvc_path"]: tags["dvc_hash"] for tags in models}
    assert {
        "data/mined/failures",
        "models/start/tiny",
        "models/students/reflective-0",
    } < tracked.keys()
    assert tracked.items() <= hashes.items()
    assert not list((smoke.root / ".reflectory").rglob("*.safetensors"))
    assert (smoke.root / "models/start/tiny/model.safetensors").stat().st_nlink == 2


def test_lineage_reaches_every_source_and_no_other(smoke):
    shown = smoke.run("reflectory", "lineage", "hindsight")
    for source in (
        "data/mined/lessons",
        "models/teachers/weak",
        "data/traces/attempts",
        "train.parquet",
        "code: hash",
    ):
        assert source in shown
    assert "failures" not in shown
    assert "Did you mean 'direct-0'" in smoke.refused("reflectory", "lineage", "diret")


def test_a_registered_student_comes_back_from_the_registry(smoke, tmp_path):
    copy = smoke.copy(tmp_path / "copy")  # whose MLflow store is empty
    assert "models:/direct/1" in copy.run("reflectory", "register", "direct-0")
    assert (copy.root / "models/students/direct-0/model.safetensors").stat().st_nlink == 2
    copy.run("rm", "-r", "models")
    copy.run("reflectory", "fetch", "models:/direct/1", "back")
    assert (copy.root / "back/model.safetensors").read_bytes() == smoke.weights("direct-0")
    assert AutoModelForCausalLM.from_pretrained(copy.root / "back").config.hidden_size == 64


def test_sync_closes_a_run_that_died_with_its_machine_and_restores_the_current_scores(
    smoke, tmp_path
):
    copy, score = smoke.copy(tmp_path / "copy"), "test/arithmetic/accuracy"
    copy.run("reflectory", "sync")
    client, runs = copy.mlflow()
    client.log_metric(runs["distill@direct-0"].info.run_id, score, 2)  # as an undone edit would
    lost = copy.json("records/curate.json") | {"stage": "lost", "attempt": "a", "status": "RUNNING"}
    (copy.root / ".reflectory/outbox/a.json").write_text(json.dumps(lost))
    copy.run("reflectory", "sync")
    _, synced = copy.mlflow()
    assert synced["lost"].info.status == "KILLED"
    assert (
        synced["distill@direct-0"].data.metrics[score]
        == runs["evaluate@direct-0"].data.metrics[score]
    )


def test_a_folder_is_hashed_by_its_content_even_where_dvc_ignores_it(smoke, tmp_path, monkeypatch):
    monkeypatch.chdir(smoke.copy(tmp_path / "copy").root)
    shutil.copytree("models/start/tiny", "sweeps/winner")
    assert dvc_hash(Path("sweeps/winner")) == dvc_hash(Path("models/start/tiny"))


def test_inputs_and_a_probe_that_is_switched_off_import_no_torch():
    modules = "stages.inputs", "stages.plan", "stages.probe", "stages.track", "workspace.cli.main"
    code = "".join(f"import reflectory.{name}\n" for name in ("workspace.launch", *modules))
    listing = [sys.executable, "-c", f"{code}import sys; print(*sys.modules)"]
    imported = subprocess.check_output(listing, text=True).split()
    assert "reflectory.stages.inputs" in imported
    assert not {"torch", "transformers", "mlflow", "prefect"} & {*imported}
