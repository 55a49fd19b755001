"""Reflectory installed away from its checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM
from workspaces import CHECKOUT, Workspace

from reflectory import ReflectoryError
from reflectory.runs.models import model_folder

pytestmark = pytest.mark.slow


def wheel(folder):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT], check=True
    )
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this copy of the source is not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


def install(source, folder):
    """A new environment's folder. It borrows this one's packages, but not the checkout."""
    home = folder / "an environment"
    venv.create(home)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    pip = [home / "bin/python", "-m", "pip"]
    subprocess.run([*pip, "install", *options, source(folder)], check=True)
    return home


def test_the_example_trains_in_an_empty_folder(tmp_path):
    example = CHECKOUT / "examples/train.py"
    assert len(example.read_text().splitlines()) <= 40
    try:
        model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ReflectoryError as error:
        pytest.skip(str(error))
    python, folder = install(wheel, tmp_path) / "bin/python", tmp_path / "empty"
    folder.mkdir()
    script = shutil.copy(example, tmp_path)
    where = [python, "-I", "-c", "import reflectory; print(reflectory.__file__)"]
    assert str(tmp_path) in subprocess.check_output(where, text=True)

    printed = subprocess.check_output([python, "-I", script], cwd=folder, text=True)
    assert "a gain of +" in printed
    assert [path.name for path in folder.iterdir()] == ["model"]
    assert AutoModelForCausalLM.from_pretrained(folder / "model").num_parameters() > 10**8


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_workspace_runs_the_smoke_recipe(source, tmp_path):
    home = install(source, tmp_path)
    python, packages = home / "bin/python", next(home.glob("lib/*/site-packages"))

    # No environment is active: neither `python` nor `reflectory` on PATH is the right one.
    folder = tmp_path / "mes expériences"
    Workspace(tmp_path, PATH="/usr/bin:/bin").run(
        home / "bin/reflectory", "init", folder, "--recipe", "smoke"
    )
    workspace = Workspace(folder, PATH="/usr/bin:/bin", PYTHONPATH="")
    assert Path((folder / ".reflectory/python").read_text()) == python
    workspace.run(python, "-m", "dvc", "repro")
    assert len(workspace.json("reports/summary.json")["results"]) == 5

    with (packages / "reflectory/evaluation/report/page.py").open("a") as installed:
        installed.write("CHANGED = 1\n")
    output = workspace.run(python, "-m", "dvc", "repro")
    assert [line for line in output.splitlines() if "Running" in line] == [
        "Running stage 'inputs':",
        "Running stage 'report':",
        "Running stage 'track':",
    ]
