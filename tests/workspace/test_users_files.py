"""What users do among the outputs, on the release's models in a real DVC cache."""

import shutil
from pathlib import Path

import pytest
from dvc.repo import Repo
from keep_release import RELEASED
from ruamel.yaml import YAML

from reflectory.workspace import dvc_repo
from reflectory.workspace.cli.cleaning import clean_workspace
from reflectory.workspace.outputs.additions import protect_additions
from reflectory.workspace.outputs.spares import save_spares
from reflectory.workspace.scaffold import create_workspace

MODEL, RECORD = "models/students/direct-0", "records/distill/direct-0.json"
STAGES = {"distill@direct-0": {"cmd": "true", "outs": [MODEL, RECORD]}}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    create_workspace(root := tmp_path / "workspace", "smoke")
    monkeypatch.chdir(root)
    shutil.copytree(RELEASED / "format_1" / MODEL, MODEL)
    Path(RECORD).parent.mkdir(parents=True)
    shutil.copyfile(RELEASED / "format_1" / RECORD, RECORD)
    graph = Path("dvc.yaml").read_bytes()
    YAML().dump({"stages": {"old": STAGES["distill@direct-0"]}}, Path("dvc.yaml"))
    with Repo() as repo:
        repo.commit(force=True)
    return graph


def save_over(path):
    """As an editor does that is told to override a file's protection."""
    path.chmod(0o644)
    path.write_text("mine")
    path.chmod(0o444)


def test_an_output_that_was_saved_over_is_kept_and_the_stages_own_comes_back():
    config = Path(MODEL, "config.json")
    original = config.read_bytes()
    save_spares([Path(MODEL)])
    save_over(config)
    protect_additions(STAGES)
    with Repo() as repo:
        repo.checkout()
    assert config.read_bytes() == original
    assert Path("kept", config).read_text() == "mine"


def test_the_cache_never_serves_an_edit_as_a_result():
    weights = Path(MODEL, "model.safetensors")
    cached = dvc_repo.cache_path(dvc_repo.dvc_hash(weights))
    save_over(weights)
    protect_additions(STAGES)
    assert not cached.exists() and Path("kept", weights).read_text() == "mine"


@pytest.mark.parametrize("folder", [MODEL, "link"])
def test_cleaning_spares_an_old_arm_that_params_start_from(folder, workspace, capsys):
    Path("dvc.yaml").write_bytes(workspace)
    Path("link").symlink_to(MODEL)
    params = YAML().load(Path("params.yaml"))
    params |= {"teachers": {}, "traces": {}, "mined": {}, "students": {}}
    params["models"] = {"tiny": {"folder": folder}}
    YAML().dump(params, Path("params.yaml"))
    before = dvc_repo.dvc_hash(Path(MODEL))
    clean_workspace(dry_run=False)
    assert dvc_repo.dvc_hash(Path(MODEL), afresh=True) == before
    assert f"{MODEL} stays" in capsys.readouterr().out
