"""Every method trains a model that reads images, on questions or episodes that have them."""

from dataclasses import replace

import catalogue
import pytest
import seeing
import torch
from catalogue import NEED_EPISODES, SETTINGS, TRAINING, method, weights

from reflectory.engine.generation import sampler
from reflectory.engine.model_input import images_among
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.trainer import Trainer

WORLDS = ("dream_gym", "ds_world", "imagine_then_plan")  # a world model writes no image
QUICK = ("grpo", "opd", "reflect_rl", "seed", "dpo", "srpo", "reflect_r1", "trimpi")


def talker(seed=0, family="idefics3"):
    model = seeing.model(family, seed, image_options={"do_image_splitting": False})
    model.chat.stop_ids += tuple(range(150, 240))
    return model


def with_images(problems, tmp_path_factory):
    shown = [replace(p, question=f"{seeing.image(n)}\nWhat?") for n, p in enumerate(problems)]
    models = [talker(seed) for seed in (1, 2, 3)]
    return shown, catalogue.resources_for(shown, tmp_path_factory.mktemp("mined"), models)


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    kinds = catalogue.questions(), catalogue.games("Slides")
    return [with_images(problems, tmp_path_factory) for problems in kinds]


@pytest.fixture(scope="module")
def text_world(tmp_path_factory):
    return with_images(catalogue.games(), tmp_path_factory)


def trained(chosen, material, folder, family="idefics3"):
    phases = chosen.phases(TRAINING.model_copy(update={"steps": 2}))
    trainer = Trainer(talker(0, family), phases, *material, 0, Checkpoints(folder))
    trainer.run()
    return trainer.policy


@pytest.mark.parametrize(
    "name",
    [
        n if n in QUICK else pytest.param(n, marks=pytest.mark.slow)
        for n in SETTINGS
        if n not in WORLDS
    ],
)
def test_it_trains(name, material, tmp_path):
    plays = name in NEED_EPISODES or (method(name).plays_episodes and name != "grpo")
    policy = trained(method(name), material[plays], tmp_path)
    assert not torch.equal(weights(policy), weights(talker()))


@pytest.mark.slow
@pytest.mark.parametrize("name", WORLDS)
def test_a_world_method_trains_where_only_the_question_has_an_image(name, text_world, tmp_path):
    policy = trained(method(name), text_world, tmp_path)
    assert not torch.equal(weights(policy), weights(talker()))


def test_a_rule_book_may_hold_an_image(material, tmp_path, monkeypatch):
    def generate(generator, prompts, *others, real=sampler.LocalGenerator.generate, **options):
        shown.extend(book in images_among(prompt.ids).values() for prompt in prompts)
        return real(generator, prompts, *others, **options)

    book, shown = seeing.image(9), []
    monkeypatch.setattr(sampler.LocalGenerator, "generate", generate)
    trained(method("trimpi", rules=f"Do as {book} says."), material[0], tmp_path)
    assert shown == [False, True] * (len(shown) // 2) and shown


def test_a_family_on_the_plain_path_plays_episodes(material, tmp_path):
    policy = trained(method("grpo", kl=0.1), material[1], tmp_path, "qwen2_5_vl")
    assert not torch.equal(weights(policy), weights(talker(0, "qwen2_5_vl")))
