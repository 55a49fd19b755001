"""The commands `init` and `check`, and those that users script against."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from workspaces import checked, command, smoke_params

from reflectory.errors import ReflectoryError
from reflectory.methods.base import all_methods
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dvc_repo import stage_graph
from reflectory.workspace.scaffold import create_workspace, update_workspace

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_init_keeps_what_is_there():
    Path(".gitignore").write_text("mine")
    create_workspace(Path(), "smoke")
    assert Path(".gitignore").read_text().startswith("mine\n")
    with pytest.raises(ReflectoryError, match=r"already has params\.yaml"):
        create_workspace(Path(), "default")
    assert read_params() == smoke_params()


def test_the_commands_that_users_script_against(capsys):
    Path("rows").write_text(
        '{"question": "Q", "answer": 4, "response": "4"}\n'
        '{"question": "R", "answer": 5, "response": ""}'
    )
    assert command("methods", "--json") == 0
    names = {method["name"] for method in json.loads(capsys.readouterr().out)}
    assert names == all_methods().keys() > {"grpo", "opd", "reflect_rl", "direct_opd", "seed"}
    assert command("problems", "rows") == command("grade", "rows") == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"question": "Q", "answer": "4"},
        {"question": "R", "answer": "5"},
        {"correct": True},
        {"correct": False},
    ]
    assert command("problems", "rows", "--column", "answer=response") == 0
    assert command("grade", "rows", "--grader", '{"name": "numeric", "tolerance": 0.1}') == 0
    assert "unknown key 'anser'" in command("problems", "rows", "--column", "anser=x")
    assert "Cannot read gone" in command("grade", "gone")
    assert "no params.yaml" in command("check")
    assert "Did you mean 'smoke'" in command("init", "new", "--recipe", "smok")


def test_check_reads_small_files(capsys):
    Path("rows.csv").write_text("Frage,answer\nWarum?,1\n")
    checked(**{"data.train.arithmetic": {"file": "rows.csv"}})
    assert "data.train.arithmetic: rows.csv: no row has a question" in command("check")
    checked(**{"data.train.arithmetic": {"file": "rows.csv", "columns": {"question": "Frage"}}})
    assert command("check") == 0
    assert "students.direct: 16,896 tokens of rollouts" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["inside a repository", "without git"])
def test_dvc_can_read_a_workspace_that_is_not_its_own_repository(place, tmp_path):
    if place == "inside a repository":
        subprocess.run(["git", "init", "--quiet"], check=True)
    create_workspace(folder := tmp_path / "workspace", "smoke")
    if place == "without git":
        shutil.rmtree(folder / ".git")
        update_workspace(folder)
    assert not (folder / ".git").exists()
    assert "distill@direct-0" in stage_graph(folder)
