"""Reflectory installed away from its checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from workspaces import CHECKOUT, Workspace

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


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_workspace_runs_the_smoke_recipe(source, tmp_path):
    # The dependencies are borrowed from this environment, but not its link to the checkout.
    home = tmp_path / "an environment"
    venv.create(home)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, options = (
        home / "bin/python",
        ["--no-deps", "--no-build-isolation", "--ignore-installed"],
    )
    subprocess.run([python, "-m", "pip", "install", *options, source(tmp_path)], check=True)

    # No environment is active: neither `python` nor `reflectory` on PATH is the right one.
    folder = tmp_path / "mes expériences"
    Workspace(tmp_path, PATH="/usr/bin:/bin").run(
        home / "bin/reflectory", "init", folder, "--recipe", "smoke"
    )
    workspace = Workspace(folder, PATH="/usr/bin:/bin")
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
