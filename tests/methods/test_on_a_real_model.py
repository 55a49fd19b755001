"""Two steps of each method on SmolLM2-135M, with the 360M model as its teacher."""

import math
from dataclasses import replace

import catalogue
import pytest
from catalogue import NEED_EPISODES, SETTINGS, method

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.resources import Resources
from reflectory.engine.loading.sources import ModelSource
from reflectory.errors import ReflectoryError
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Training
from reflectory.training.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real model")]

ASKED = ["2 + 2 = ?", "Hi!", "3 + 5 = ?", "Thanks!"]


@pytest.fixture(scope="module")
def published():
    try:
        names = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
        folders = {size: ModelSource(hub=name).files(weights=True) for size, name in names.items()}
    except ReflectoryError as error:
        pytest.skip(f"SmolLM2 cannot be had here: {error}")
    return Resources(folders, ChatSettings(system="Reply in a few words."))


@pytest.fixture(scope="module")
def material(published, tmp_path_factory):
    problems = [replace(p, question=q) for p, q in zip(catalogue.questions(), ASKED, strict=True)]
    models = [published.model(size) for size in ("360M", "135M", "135M")]
    return problems, catalogue.resources_for(problems, tmp_path_factory.mktemp("mined"), models)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in NEED_EPISODES])
def test_it_takes_two_steps(name, published, material, tmp_path):
    # rapo learns only from replies that state an answer, or that differ in being right.
    phases = method(name, **{"rollouts": 8} if name == "rapo" else {}).phases(
        Training(steps=2, prompts_per_step=2, max_new_tokens=14)
    )
    policy = published.trainable("135M")
    history = Trainer(policy, phases, *material, 0, Checkpoints(tmp_path)).run().history[-2:]
    assert all(math.isfinite(step["loss"]) for step in history)
    assert any(step["grad_norm"] > 0 for step in history)
