"""What holds for all methods alike."""

from dataclasses import replace

import catalogue
import pytest
import torch
from catalogue import SETTINGS, TRAINING, method, trainer, weights

from reflectory.endpoints import Reply
from reflectory.engine.generation import sampler
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import save_model
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.methods.agents import pats
from reflectory.methods.base import Untrained, all_methods
from reflectory.mining.heuristics import Heuristics
from reflectory.mining.verdicts import JudgeModel
from reflectory.training.settings import Validation

POLITE = Reply("Be polite.", False, 3)


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    problems = catalogue.games()
    return problems, catalogue.resources_for(problems, tmp_path_factory.mktemp("mined"))


@pytest.fixture(scope="module")
def single_turns(tmp_path_factory):
    problems = catalogue.questions()
    return problems, catalogue.resources_for(problems, tmp_path_factory.mktemp("mined"))


@pytest.fixture(autouse=True)
def reviewer_that_edits(monkeypatch):
    """A random model would never write an edit, and the bank would stay empty."""
    monkeypatch.setattr(pats, "write_lines", lambda *asked: [f"add tip {asked[-1] % 100}"])


def test_the_catalogue_is_whole():
    trained = {name for name, kind in all_methods().items() if not issubclass(kind, Untrained)}
    assert trained == SETTINGS.keys()


@pytest.mark.parametrize("name", SETTINGS)
def test_it_trains_and_resumes_bit_for_bit(name, material, single_turns, tmp_path, monkeypatch):
    """On episodes, if it can play them."""
    # These games end themselves, which would leave webseer no second submission.
    material = material if method(name).plays_episodes and name != "webseer" else single_turns
    if name == "llm_tutor":  # a random model writes no whole requirement
        monkeypatch.setattr(JudgeModel, "write", lambda _, asked, *how: [POLITE] * len(asked))

    def kill_after(steps):
        def kill(history):
            if len(history) > steps:
                raise InterruptedError

        return kill

    def make(folder, **options):
        return trainer(method(name).phases(TRAINING), *material, tmp_path / folder, **options)

    expected = (whole := make("whole")).run()
    for steps in range(1, len(expected.history)):
        with pytest.raises(InterruptedError):
            make("killed", on_step=kill_after(steps)).run()
    found = (resumed := make("killed")).run()
    assert found.resumed_from == steps
    assert torch.equal(weights(resumed.policy), weights(whole.policy))
    assert not torch.equal(weights(whole.policy), weights(catalogue.talker()))
    assert [row | {"seconds": 0} for row in found.history] == [
        row | {"seconds": 0} for row in expected.history
    ]

    last, curves = expected.history[-1], {"entropy", "clipped_share", "length"}
    if name not in ("sft", "heal", *catalogue.ON_PAIRS):  # these sample nothing
        if last.get("replaced") != 1:  # else ovd trains on no token that was sampled
            curves.add("kl/sampler")
        if name not in ("re_opd", "relay_opd", "adwin"):  # these may finish no reply
            curves.add("reward")
    assert curves <= last.keys()
    assert last.get("submissions") != 1 and last.get("requirements") != 0


@pytest.mark.parametrize(
    "name",
    [
        *("reflect_rl", "seed", "turnsight", "step_opsd", "pats", "experiential_rl", "mad_opd"),
        *("sdft", "trimpi", "rubric_em"),
    ],
)
def test_no_private_context_reaches_validation_or_evaluation(name, material, tmp_path, monkeypatch):
    def generate(generator, prompts, *others, real=sampler.LocalGenerator.generate, **options):
        seen.extend(prompt.ids for prompt in prompts)
        return real(generator, prompts, *others, **options)

    seen, tested = [], [replace(game, question=f"Test {game.question}") for game in material[0]]
    monkeypatch.setattr(sampler.LocalGenerator, "generate", generate)
    checked = {"validation": Validation(), "validation_problems": tested}
    trained = trainer(method(name).phases(TRAINING), *material, tmp_path / "steps", **checked)
    trained.run()
    save_model(trained.policy, folder := tmp_path / "model")
    evaluation = Evaluation(max_new_tokens=12)
    evaluation.run(
        LocalGenerator(trained.policy), {"test": tested}, tmp_path, Heuristics.beside(folder)
    )
    chat = trained.policy.chat
    shown = [chat.tokenizer.decode(prompt) for prompt in seen[-8:]]
    assert shown == [f"<|user|>{game.question}<|end|><|assistant|>" for game in tested] * 2
