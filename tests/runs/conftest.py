import pytest
from catalogue import talker

from reflectory.engine.loading.pretrained import save_model


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """The folder of a random model that ends its turn after a few tokens."""
    save_model(talker(), folder := tmp_path_factory.mktemp("start"))
    return folder


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
