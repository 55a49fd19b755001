"""Real MLflow, sent the records and models that the release stored."""

import json
import math
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from base64 import b64encode
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import httpx
import mlflow
import postgres
import pytest
import torch
from dvc.repo import Repo
from keep_release import RELEASED
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
from workspaces import free_port, wait_until

from reflectory.engine.loading.pretrained import load_network
from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.summary import result_rows
from reflectory.supervisor import supervised
from reflectory.workspace import dvc_repo, secrets
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.stages.report_inputs import gather_subjects
from reflectory.workspace.tracking.costs import LOADING, own_cost
from reflectory.workspace.tracking.records import Record, outbox, record_path, workspace_records
from reflectory.workspace.tracking.registry import (
    fetch_model,
    register_model,
    registered_hashes,
    sync_records,
)
from reflectory.workspace.tracking.store import make_ready
from reflectory.workspace.tracking.tracker import Tracker

KEPT = ("direct", "every_input")  # a whole model and an adapter
EVALUATION = record_path("evaluate@direct-0")


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    make_ready(path := tmp_path_factory.mktemp("store") / "mlflow.db")
    return path


@pytest.fixture(autouse=True)
def workspace(empty_store, tmp_path, monkeypatch):
    monkeypatch.chdir(root := shutil.copytree(RELEASED / "format_1", tmp_path / "workspace"))
    monkeypatch.setenv("no_proxy", "*")
    Path(".reflectory").mkdir()
    shutil.copy(empty_store, ".reflectory")
    Repo.init(no_scm=True).close()
    adapter = Record.load(path := record_path("distill@every_input-0"))  # kept without its README
    replace(adapter, outputs={o: dvc_repo.dvc_hash(Path(o)) for o in adapter.outputs}).save(path)
    secrets._known_secrets.cache_clear()
    with patch.dict(os.environ):  # MLflow writes its address there
        yield root
        mlflow.set_tracking_uri(None)


def keep_only(*stages):
    for record in workspace_records():
        if record.stage not in ("prepare@tiny", *stages):
            record_path(record.stage).unlink()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request):
    if request.param == "sqlite":
        yield f"sqlite:///{Path('.reflectory/mlflow.db').resolve()}"
    else:
        with postgres.database() as address:
            yield address


@pytest.fixture
def server(database, tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    options = ["--port", address.partition(":")[2], "--workers", "1"]
    options += ["--backend-store-uri", database, "--artifacts-destination", str(tmp_path / "kept")]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:Tr0ub4dor-3@{address}")

    def answers():
        try:
            return httpx.get(f"http://{address}/health", trust_env=False)
        except httpx.TransportError:
            return None

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with supervised([sys.executable, "-m", "mlflow", "server", *options], **quiet):
        wait_until(answers, pause=0.5)
        yield


def run_of(stage):
    tracker = Tracker()
    return tracker.client.get_run(tracker.find(Record.load(record_path(stage))).info.run_id)


def model_of(stage):
    return Tracker().model_made_by(run_of(stage))


def scores_in(values):
    return {name: value for name, value in values.items() if name.startswith("test/")}


def evaluations():
    """One with two benchmarks, and a later one with fewer samples, a benchmark less."""
    stored = Record.load(EVALUATION)
    first = {"test/a/accuracy": 0.5, "test/a/pass_at_2": 0.75, "test/b/accuracy": 0.25}
    first, second = (
        replace(stored, attempt=name, metrics=scores)
        for name, scores in {"first": first, "second": {"test/a/accuracy": 0.125}}.items()
    )
    return first, second, first


def test_a_run_and_its_model_show_the_current_scores_alone(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    keep_only("distill@direct-0", "evaluate@direct-0")
    client, run_id = Tracker().client, None
    for evaluation in evaluations():
        evaluation.save(EVALUATION)
        sync_records()
        run = run_of("distill@direct-0")
        users = {"test/by_hand": 1.0} if run_id else {}
        assert scores_in(run.data.metrics) == evaluation.metrics | users
        listed = [(metric.key, metric.value) for metric in model_of("distill@direct-0").metrics]
        assert sorted(listed) == sorted(evaluation.metrics.items())
        assert len(client.get_metric_history(run.info.run_id, "test/a/accuracy")) == 1
        [current] = Tracker().search("tags.stage = 'evaluate' AND tags.current = 'true'")
        assert current.data.tags["attempt"] == evaluation.attempt
        assert run_id in (None, run.info.run_id)
        client.log_metric(run_id := run.info.run_id, "test/by_hand", 1)


def test_a_sweep_leaves_the_workspaces_scores(monkeypatch):
    keep_only("distill@direct-0", "evaluate@direct-0")
    first, second, _ = evaluations()
    first.save(EVALUATION)
    sync_records()
    monkeypatch.setenv("REFLECTORY_SWEEP_POINT", "sweeps/samples/1")
    replace(second, tags={"sweep_point": "sweeps/samples/1"}).save(EVALUATION)
    sync_records()
    assert scores_in(run_of("distill@direct-0").data.metrics) == first.metrics


@pytest.mark.slow
def test_a_server_shows_the_current_scores_and_gives_back_an_adapter(server, tmp_path, capfd):
    keep_only("distill@direct-0", "evaluate@direct-0", "distill@every_input-0")
    for evaluation in evaluations():
        evaluation.save(EVALUATION)
        sync_records()
        shown = scores_in(run_of("distill@direct-0").data.metrics)
        assert {k: v for k, v in shown.items() if not math.isnan(v)} == evaluation.metrics
        model = model_of("distill@direct-0")
        tags = {k: float(v) for k, v in model.tags.items() if k.startswith("score.")}
        assert tags == {f"score.{k.replace('/', '.')}": v for k, v in evaluation.metrics.items()}
        assert not model.metrics
    register_model("every_input", None)
    assert [*tmp_path.glob("kept/**/adapter_model.safetensors")]
    shutil.rmtree("models")
    fetch_model("models:/every_input/1", Path("back"))
    assert AutoPeftModelForCausalLM.from_pretrained("back").peft_config
    assert "Tr0ub4dor" not in "".join(capfd.readouterr()) + Path("back/MLmodel").read_text()


def test_mlflow_shows_the_costs_of_the_report():
    rows = [row for row in result_rows(gather_subjects(load_recipe())) if "cost" in row]
    for record in workspace_records():
        if record.kind not in ("prepare", "teach", "trace", "mine", "distill"):
            record_path(record.stage).unlink()
    tracker, stored = Tracker(), Record.load(record_path("distill@direct-0"))
    run_id = tracker.send(stored, workspace_records()).info.run_id
    tracker.client.log_metric(run_id, "cost/seconds", stored.metrics["cost/seconds"])  # as it was
    sync_records()
    assert len(rows) == 7 and any(row["cost"]["teachers_seconds"] for row in rows)
    for row in rows:
        stage = f"teach@{row['name']}" if row["role"] == "teacher" else f"distill@{row['name']}-0"
        shown = run_of(stage).data.metrics
        row["cost"].pop("flops_shared", None)  # it depends on the other arms, and not on the run
        assert {name: shown[f"cost/{name}"] for name in row["cost"]} == pytest.approx(row["cost"])
    whole = run_of("distill@direct-0").data.metrics["cost/whole_stage/seconds"]
    assert whole == stored.metrics["cost/seconds"]


def test_a_run_has_its_replies_as_a_table():
    stored, tracker = Record.load(record_path("distill@direct-0")), Tracker()
    reply = {"step": 9, "question": "Why?", "reply": "<b>So.</b>", "reward": 1.0}
    run_id = tracker.send(replace(stored, replies=[reply]), []).info.run_id
    table = tracker.client.load_table(tracker.experiment, "replies.json", [run_id])
    assert table.to_dict("records")[-1] == reply and len(table) > 1


def test_loading_a_model_is_no_part_of_a_teachers_cost():
    traced = Record.load(record_path("trace@attempts"))
    assert own_cost(replace(traced, metrics={"cost/seconds": 9, LOADING: 7})) == {"seconds": 2}


def test_a_run_is_linked_to_the_models_behind_its_data():
    keep_only("teach@weak", "trace@attempts", "mine@rates", "mine@lessons", "distill@retrieving-0")
    traced = Record.load(record_path("trace@attempts"))
    traced.inputs = Record.load(record_path("teach@weak")).outputs
    traced.save(record_path("trace@attempts"))
    sync_records()
    linked = [used.model_id for used in run_of("mine@rates").inputs.model_inputs]
    assert linked == [model_of("teach@weak").model_id]
    assert linked[0] in [
        used.model_id for used in run_of("distill@retrieving-0").inputs.model_inputs
    ]


@pytest.mark.parametrize("call", ["finalize_logged_model", "log_outputs", "set_terminated"])
def test_a_delivery_that_was_interrupted_is_completed_once(call, monkeypatch):
    keep_only("distill@direct-0")
    records = workspace_records()
    Tracker().send(records[0], records)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(mlflow.MlflowClient, call, interrupt)
        sync_records()
    sync_records()
    run, tracker = run_of("distill@direct-0"), Tracker()
    assert run.info.status == "FINISHED"
    assert len(run.inputs.model_inputs) == len(run.outputs.model_outputs) == 1
    assert len(tracker.client.search_logged_models([tracker.experiment])) == 2
    assert len(tracker.client.get_metric_history(run.info.run_id, "loss")) == len(
        records[1].history
    )


def interrupt(*_, **__):
    raise KeyboardInterrupt


def assert_same_model(fetched, expected):
    found = AutoModelForCausalLM.from_pretrained(fetched)
    tokens = torch.arange(8)[None]
    assert torch.allclose(found(tokens).logits, expected(tokens).logits, atol=1e-5)


@pytest.mark.parametrize("arm", KEPT)
def test_a_model_loads_however_it_was_registered(arm, tmp_path, monkeypatch):
    keep_only(stage := f"distill@{arm}-0")
    expected = load_network(Path(f"models/students/{arm}-0"), torch.float32)
    sync_records()
    model, client = model_of(stage), Tracker().client
    mlflow.register_model(model.model_uri, "mine")
    mlflow.register_model(f"runs:/{model.source_run_id}/{arm}-0", "mine")
    client.create_model_version("mine", model.artifact_location, model.source_run_id)
    client.set_registered_model_alias("mine", "best", 2)
    needed = [f"models/students/{arm}-0", *["models/start/tiny"] * (arm == "every_input")]
    assert registered_hashes() == {dvc_repo.dvc_hash(Path(path)) for path in needed}
    with dvc_repo.open_repo() as repo:
        repo.add(["models/start/tiny", f"models/students/{arm}-0"])
    shutil.rmtree("models")
    shutil.copytree(RELEASED / "format_1/models/teachers/weak", "models/start/tiny")  # a rerun's
    uris = ["models:/mine/1", "models:/mine@best", "models:/mine/latest", model.model_uri]
    for number, uri in enumerate(uris):
        fetch_model(uri, tmp_path / "new" / str(number))
    monkeypatch.chdir(tmp_path)
    for number in range(len(uris)):
        assert_same_model(f"new/{number}", expected)


def test_weights_come_from_dvcs_remote(tmp_path):
    keep_only("distill@direct-0")
    sync_records()
    with dvc_repo.open_repo() as repo:
        with repo.config.edit() as config:
            config["remote"]["far"], config["core"]["remote"] = {"url": f"{tmp_path}/far"}, "far"
        repo.add("models/students/direct-0")
        repo.push()
    shutil.rmtree("models")
    shutil.rmtree(".dvc/cache")
    fetch_model(model_of("distill@direct-0").model_uri, Path("back"))
    expected = load_network(RELEASED / "format_1/models/students/direct-0", torch.float32)
    assert_same_model("back", expected)


def test_a_registered_adapter_needs_no_workspace(tmp_path, monkeypatch):
    keep_only("distill@every_input-0")
    expected = load_network(Path("models/students/every_input-0"), torch.float32)
    register_model("every_input", None)
    shutil.rmtree("models")
    (tmp_path / "elsewhere").mkdir()
    os.environ["MLFLOW_TRACKING_URI"] = mlflow.get_tracking_uri()  # `workspace` undoes it
    monkeypatch.chdir(tmp_path / "elsewhere")
    fetch_model("models:/every_input/1", Path("back"))
    assert_same_model("back", expected)
    assert AutoPeftModelForCausalLM.from_pretrained("back").peft_config


def test_what_a_user_does_in_a_models_folder_stays_out_of_the_registry():
    keep_only("distill@direct-0")
    folder = Path("models/students/direct-0")
    written = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ReflectoryError, match="Run `dvc repro`"):
        register_model("direct", None)
    Path(".dvcignore").write_text(f"/{folder}/notes.txt\n")  # as `dvc repro` would
    dvc_repo.forget_ignore_rules()
    sync_records()
    fetch_model(model_of("distill@direct-0").model_uri, Path("unregistered"))
    register_model("direct", None)
    (folder / "config.json").write_text("mine")
    fetch_model("models:/direct/1", Path("registered"))
    for fetched in map(Path, ("unregistered", "registered")):
        assert {name: (fetched / name).read_bytes() for name in written} == written
        assert not (fetched / "notes.txt").exists()


def test_a_model_that_a_user_logged_in_mlflows_layout_loads():
    client = Tracker().client
    run_id = client.create_run(Tracker().experiment).info.run_id
    for file in (folder := Path("models/students/direct-0")).glob("*.*"):
        place = "components/tokenizer" if file.name.startswith("tokenizer") else "model"
        client.log_artifact(run_id, file, f"mine/{place}")
    client.create_registered_model("mine")
    client.create_model_version("mine", f"runs:/{run_id}/mine")
    Path("back").mkdir()
    fetch_model("models:/mine/1", Path("back"))
    assert {file.name for file in Path("back").iterdir()} == {f.name for f in folder.glob("*.*")}


@pytest.mark.slow
def test_sync_fills_in_what_a_damaged_store_has_lost():
    keep_only("distill@direct-0", "evaluate@direct-0")
    register_model("direct", None)
    sync_records()
    store, before = Path(".reflectory/mlflow.db").resolve(), run_of("distill@direct-0").data
    with closing(sqlite3.connect(store)) as database, store.open("r+b") as file:
        [(size,)] = database.execute("PRAGMA page_size")
        lost = "SELECT rootpage FROM sqlite_master WHERE name IN ('latest_metrics', 'params')"
        for (page,) in database.execute(lost).fetchall():
            file.seek((page - 1) * size)
            file.write(bytes(size))
    # In a process of its own, since this one keeps the damaged file open.
    subprocess.run([Path(sys.executable).with_name("reflectory"), "sync"], check=True)
    client = mlflow.MlflowClient(uri := f"sqlite+pysqlite:///{store}", uri)
    run = client.get_run(client.get_model_version("direct", 1).run_id)
    assert (run.data.params, scores_in(run.data.metrics)) == (
        before.params,
        scores_in(before.metrics),
    )
    listed = client.get_logged_model(run.outputs.model_outputs[0].model_id).metrics
    assert sorted(metric.key for metric in listed) == sorted(scores_in(before.metrics))


def test_what_would_not_load_is_refused_and_leaves_nothing(tmp_path):
    keep_only("distill@direct-0", "teach@named")
    sync_records()
    client = Tracker().client
    client.create_registered_model("odd")
    shutil.copytree("models/students/direct-0", tmp_path / "cut", copy_function=shutil.copyfile)
    (tmp_path / "cut/model.safetensors").write_bytes(b"half")
    for source in (tmp_path / "cut", Path("data/mined/rates").resolve()):
        client.create_model_version("odd", source.as_uri())
    shutil.rmtree("models/students")
    refusals = {
        "models:/odd/1": "does not load",
        "models:/odd/2": "holds no transformers model",
        "models:/odd/3": "not found",
        "models:/odd@none": "alias none not found",
        model_of("distill@direct-0").model_uri: "DVC has none here for models/students/direct-0",
        model_of("teach@named").model_uri: "only names two other models",
    }
    before = set(Path().iterdir())
    for uri, reason in refusals.items():
        with pytest.raises(ReflectoryError, match=reason):
            fetch_model(uri, Path("deep/back"))
    assert set(Path().iterdir()) == before


def test_no_secret_reaches_the_store(monkeypatch):
    keys = {"JUDGE": "sk-Qx7/Zr2+Lm9vT4bN", "HF_TOKEN": "hf_W3pK8dYu5RcA1s"}
    for name, key in keys.items():
        monkeypatch.setenv(name, key)
    Path("params.yaml").write_text("data: [{endpoint: {key_variable: JUDGE}}]")
    spelt = [
        spelling
        for key in keys.values()
        for spelling in (key, key.replace("/", r"\/"), quote(key, ""), b64encode(key.encode()))
    ]
    extra = {"api_key": "Vb6Hn", "proxy": "https://ann:Jd5Tg@host/a?sig=Fy8Wq&page=2"}
    failed = replace(
        Record.load(record_path("curate")),
        status="FAILED",
        tags={"error": f"Refused: {' or '.join(map(str, spelt))}"},
        params={"traces.t": {"extra": extra, "eos_token": "</s>", "key_variable": "JUDGE"}},
    )
    failed.save(outbox() / f"{failed.attempt}.json")
    Tracker().send_outbox([])
    stored = Path(".reflectory/mlflow.db").read_bytes().decode(errors="replace")
    pieces = ("Lm9vT4bN", "W3pK8d", "c2stUXg3", "Vb6Hn", "Jd5Tg", "Fy8Wq")
    assert [piece for piece in pieces if piece in stored] == []
    run = run_of("curate")
    assert run.data.tags["error"].startswith("Refused: ")
    assert (run.data.params["eos_token"], run.data.params["key_variable"]) == ("</s>", "JUDGE")


@pytest.mark.parametrize("password", ["Zq8Xw", "Zq8%2FXw7", "Zq8/Xw7", "Zq8@Xw7", "Zq8#Xw7"])
@pytest.mark.parametrize("scheme", ["http", "postgresql+nodriver", "unknown"])
def test_a_stores_password_is_in_no_message(scheme, password, monkeypatch, capfd):
    with socket.socket() as refusing, pytest.raises(ReflectoryError, match="MLflow: ") as raised:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://localhost:{password}@{address}")
        sync_records()
    said = json.dumps([str(raised.value), *capfd.readouterr()]).lower()
    assert "zq8" not in said and "xw" not in said
