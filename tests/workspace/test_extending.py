"""Which checkpoints a workspace keeps, and going on from them under DVC."""

import os
import signal
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from workspaces import Workspace, small_params, smoke_params, wait_until

from reflectory.storage import write_json
from reflectory.training.finished_runs import FinishedRun
from reflectory.workspace.cli.cleaning import _may_be_resumed
from reflectory.workspace.dependencies.stage_inputs import Inputs, essential
from reflectory.workspace.scheduling.sweeps import overridden
from reflectory.workspace.stages.checkpoint_cleanup import (
    Mark,
    delete_spent_checkpoints,
    mark_finished,
    reopen,
)

ARM = "students.direct"


@pytest.mark.parametrize(
    ("edit", "reruns", "may_go_on"),
    [
        ({"logging": {"every_steps": 1, "replies_every_steps": 2}}, False, True),
        ({"checkpoints": {"every_steps": 7, "finished_gb": 1}}, False, True),
        ({f"{ARM}.compute": {"processes": 2, "activation_checkpointing": True}}, False, True),
        ({f"{ARM}.training.micro_batch_tokens": 9, f"{ARM}.training.batch_rows": 2}, False, True),
        ({f"{ARM}.training.steps": 77}, True, True),
        ({"models.tiny.warm_start.steps": 77}, True, True),
        ({f"{ARM}.training.warmup_steps": 77}, True, False),
        ({f"{ARM}.training.keep_every_steps": 2}, True, False),
        ({f"{ARM}.method": {"name": "seed", "analyser_training": {"steps": 3}}}, True, False),
    ],
)
def test_which_edits_rerun_and_which_keep_the_checkpoints(edit, reruns, may_go_on):
    def inputs(params):
        blocks = {key: essential(params, key) for key in (ARM, "models.tiny")}
        return Inputs(blocks, {}, {}, {}, {}, params)

    before, after = inputs(smoke_params()), inputs(overridden(smoke_params(), edit))
    assert (before.fingerprint() != after.fingerprint()) == reruns
    assert (before.checkpoint_key() == after.checkpoint_key()) == may_go_on


def test_a_corpus_is_made_for_its_steps_and_a_phase_is_not():
    def key(block):
        return Inputs({"x": block}, {}, {}, {}, {}, {}).checkpoint_key()

    corpus = {"corpus": {"task": "chains"}}
    assert len({key(corpus | {"warm_start": {"steps": steps}}) for steps in (1, 2)}) == 2
    assert len({key({"phases": [{"training": {unit: 2}}]}) for unit in ("steps", "epochs")}) == 1


def test_swapping_a_pairs_models_resumes_nothing():
    def inputs(before, after):
        return Inputs({}, {}, {"x": "1", "y": "2"}, {"t.before": before, "t": after}, {}, {})

    one, other = inputs("x", "y"), inputs("y", "x")
    assert one.checkpoint_key() != other.checkpoint_key()
    assert one.fingerprint() != other.fingerprint()


def test_clean_spares_an_unfinished_run_once_an_edit_is_undone(tmp_path, monkeypatch):
    def plan(rate):
        YAML().dump(
            params := {"students": {"a": {"training": {"rate": rate}}}}, Path("params.yaml")
        )
        write_json(settings, {"params": {"students.a": essential(params, "students.a")}})
        return Path(".checkpoints/distill@a-0", Inputs.declared(definition).checkpoint_key())

    monkeypatch.chdir(tmp_path)
    definition = {"deps": [settings := Path(".plans/inputs/settings/students/a.json")]}
    first, edited = plan(1), plan(2)
    YAML().dump({"students": {"a": {"training": {"rate": 1}}}}, Path("params.yaml"))
    assert _may_be_resumed(first, definition) and not _may_be_resumed(edited, definition)


@pytest.fixture
def finish(tmp_path, monkeypatch):
    """Leaves a finished run of 400 bytes, in a workspace with room for two."""
    monkeypatch.chdir(tmp_path)
    YAML().dump({"checkpoints": {"finished_gb": 1e-6}}, Path("params.yaml"))

    def run(name, why_not=None, cached=True):
        FinishedRun(3, why_not).save(folder := tmp_path / ".checkpoints" / name)
        (folder / "weights-3.pt").write_bytes(bytes(400))
        mark_finished(folder, Mark(f"<{name}>", "inputs"))
        os.utime(folder / "finished", (0, len(list(tmp_path.rglob("finished")))))
        with Path("dvc.lock").open("a") as lock:
            lock.write(f"<{name}>" * cached)
        delete_spent_checkpoints()
        held = (file.parent for file in Path(".checkpoints").rglob("*.pt"))
        return sorted(f"{folder.parent.name}/{folder.name}" for folder in held)

    return run


def test_a_stage_keeps_one_finished_run_and_the_oldest_make_room(finish):
    finish("a/old")
    assert finish("a/new") == ["a/new"]
    assert finish("b/x") == ["a/new", "b/x"]
    assert finish("c/x") == ["b/x", "c/x"]
    assert "finished_gb" in FinishedRun.at(Path(".checkpoints/a/new")).why_not


def test_a_run_that_cannot_be_extended_is_freed_once_dvc_has_its_result(finish):
    assert finish("a/x", "it decays") == []
    assert finish("b/x", "it decays", cached=False) == ["b/x"]


@pytest.mark.parametrize(
    ("fingerprint", "cached", "stays"),
    [("inputs", True, False), ("inputs", False, True), ("more steps", True, True)],
)
def test_a_forced_rerun_trains_anew(fingerprint, cached, stays, finish):
    finish("a/x", cached=cached)
    (set_aside := Path(".checkpoints/a/x-earlier")).mkdir()
    reopen(folder := Path(".checkpoints/a/x"), fingerprint)
    assert set_aside.exists() == stays
    assert (folder / "weights-3.pt").exists() == stays and not Mark.at(folder)


@pytest.mark.slow
def test_a_teacher_is_extended_through_ctrl_c_and_cleaned(tmp_path):
    def params(steps):
        training = {"steps": steps, "prompts_per_step": 1, "keep_every_steps": 20}
        teacher = {"start": "tiny", "method": "sft", "training": training}
        return small_params() | {"teachers": {"t": teacher}, "logging": {"every_steps": 1}}

    def trained():
        folder = workspace.root / "models/teachers/t"
        weights = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}
        description = workspace.json(folder / "training.json")
        tokens = workspace.json("records/teach/t.json")["metrics"]["cost/tokens/trained"]
        return description.pop("resumed_from"), (weights, description, tokens)

    workspace = Workspace.create(tmp_path / "workspace", params(20))
    workspace.repro("teach@t")
    workspace.write_params(params(100))
    with workspace.started("dvc", "repro", "teach@t") as dvc:
        wait_until(lambda: "step 21/100" in workspace.log("dvc").read_text(), 900, 0.01)
        os.killpg(dvc.pid, signal.SIGINT)  # as a terminal does
        assert dvc.wait() != 0
    said = workspace.log("dvc").read_text()
    assert "Resuming from step 20" in said and "saved" in said and "Traceback" not in said
    assert ".checkpoints" not in workspace.run("reflectory", "clean", "--dry-run")

    workspace.repro("teach@t")
    resumed_from, extended = trained()
    assert resumed_from > 20 and len(extended[0]) == 6
    workspace.run("reflectory", "clean")
    assert not list(workspace.root.glob(".checkpoints/*/*"))
    workspace.repro("--force", "--single-item", "teach@t")
    assert trained() == (0, extended)
