import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from reflectory.workspace.commands import QUIET

os.environ.update(QUIET, REFLECTORY_DEVICE="cpu")
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "PREFECT_API_URL", "DVC_ROOT"):
    os.environ.pop(name, None)
# A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)  # tiny models gain nothing from more

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def images_stay_out_of_the_checkout(tmp_path_factory):
    os.environ["REFLECTORY_IMAGES"] = str(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(
        os.environ.get("REFLECTORY_TEST_DATA") or Path(__file__).parents[2] / "shared/data"
    )
    if not folder.is_dir():
        pytest.skip("the public data sets are not here; set REFLECTORY_TEST_DATA to their folder")
    return folder


@pytest.fixture
def stand_in():
    from stand_in_device import standing_in

    with standing_in() as device:
        yield device


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """The device's graphs, of which there are none yet. Models are loaded on that device."""
    from stand_in_device import GPU

    from reflectory.engine.generation.cuda_graphs import recorder_for

    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    recorder_for(GPU).forget()
    with patch.dict(os.environ, REFLECTORY_DEVICE=str(GPU)):
        yield recorder_for(GPU).graphs


@pytest.fixture(autouse=True)
def gpu_if_marked(request):
    """With REFLECTORY_STAND_IN=1, tests marked `gpu` run on the stand-in device."""
    if request.node.get_closest_marker("gpu"):
        if os.environ.get("REFLECTORY_STAND_IN") == "1":
            request.getfixturevalue("stand_in")
        elif not torch.cuda.is_available():
            pytest.skip("there is no CUDA GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """When tests run in parallel, those that share a costly fixture go to one process."""
    for item in items:
        for fixture in {"smoke", "server", "found", "lab"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        # Not `page.route`, which would hold every request for as long as the test polls the API.
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        page = browser.new_page(viewport={"width": 1500, "height": 1100})
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield page
        browser.close()
