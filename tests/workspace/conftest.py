import shutil

import pytest
from workspaces import Workspace, small_params


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """The smoke recipe, run to its end. Tests that change it take a copy."""
    workspace = Workspace.create(tmp_path_factory.mktemp("smoke") / "workspace")
    workspace.stages_run = workspace.repro()
    return workspace


@pytest.fixture(scope="session")
def finished_small(tmp_path_factory):
    workspace = Workspace.create(tmp_path_factory.mktemp("small") / "workspace", small_params())
    workspace.repro()
    workspace.run("git", "add", "--all")
    workspace.run("git", "-c", "user.name=Test", "-c", "user.email=", "commit", "-m", "Results")
    return workspace


@pytest.fixture
def small(finished_small, tmp_path):
    return finished_small.copy(tmp_path / "workspace")


@pytest.fixture
def afresh(small):
    """Without its finished runs' state, so that any checkpoint is the test's own."""
    shutil.rmtree(small.root / ".checkpoints")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
