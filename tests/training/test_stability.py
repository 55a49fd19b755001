"""Runs that diverge, and runs that only learn fast."""

from contextlib import nullcontext
from dataclasses import replace

import catalogue
import pytest
import tiny
import torch
from catalogue import method, trainer, weights

from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.sft import Sft
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Training
from reflectory.training.stability import require_steady_loss
from reflectory.training.trainer import Trainer, train_and_save


def run_of(name, folder, **training):
    problems = catalogue.questions()
    chosen = method(name, demonstrations=None) if name == "sft" else method(name)
    options = {"steps": 4, "prompts_per_step": 4, "max_new_tokens": 12, **training}
    resources = tiny.InMemory(teacher=catalogue.talker(seed=1))
    return trainer(chosen.phases(Training(**options)), problems, resources, folder / "steps")


@pytest.mark.parametrize("name", ["sft", "grpo", "opd"])
@pytest.mark.parametrize("rate", [1, 1000, 1e30])
def test_a_run_that_diverges_ends_with_the_cause_and_keeps_nothing(name, rate, tmp_path):
    with pytest.raises(ReflectoryError, match=r"diverged at step 1: .* learning_rate well below"):
        train_and_save(run_of(name, tmp_path, learning_rate=rate), tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert not list(tmp_path.glob("steps/*.json"))


@pytest.mark.parametrize("name", ["sft", "grpo", "opd"])
def test_so_does_one_whose_only_update_spoils_a_model_that_knew_something(name, tmp_path):
    """Its weights hardly grow, and its loss stays finite."""
    policy, teacher = (tiny.constant_model(p) for p in ([0.8, 0.1, 0.1], [0.1, 0.8, 0.1]))
    policy.network.lm_head.bias.data[:3] += 100
    chosen = Sft() if name == "sft" else method(name, rollouts=32)
    problems = [Problem("a", "b", solution="a " * 5 + "b")]
    phases = chosen.phases(Training(steps=1, learning_rate=20, max_new_tokens=2))
    run = Trainer(
        policy, phases, problems, tiny.InMemory(teacher=teacher), 0, Checkpoints(tmp_path)
    )
    with pytest.raises(ReflectoryError, match="diverged at step 1: the cross-entropy"):
        run.run()


@pytest.mark.parametrize(
    ("curve", "has_diverged"),
    [
        ([0.3, 1, 2, 3.9, 5.5, 4.2], True),
        ([0.3, 0.2, 9, 0.4, 9, 9], False),  # hard batches
        ([0, 0, 0, 5, 6, 7], False),  # a term that begins late
        ([5, 4, 0.1, 5, 5, 5], False),
    ],
)
def test_a_loss_that_climbs_and_stays_up_has_diverged(curve, has_diverged):
    step = tiny.step_for(tiny.constant_model([0.2, 0.4, 0.4]))
    step.log("loss/likelihood", curve[-1])
    with pytest.raises(ReflectoryError, match="risen") if has_diverged else nullcontext():
        require_steady_loss(step, [{"loss/likelihood": value} for value in curve[:-1]])


def test_the_steps_before_it_are_kept_and_a_resume_ends_alike(tmp_path):
    def run():
        sound = run_of("grpo", tmp_path, learning_rate=1e-3, steps=2)
        wild = run_of("grpo", tmp_path, learning_rate=1000)
        with pytest.raises(ReflectoryError, match="diverged") as raised:
            replace(sound, phases=[*sound.phases, *wild.phases]).run()
        return str(raised.value)

    assert run() == run()
    assert Checkpoints(tmp_path / "steps").latest().step == 2


def test_weights_that_are_not_finite_are_never_the_result(tmp_path):
    run = run_of("sft", tmp_path, steps=1)
    with torch.no_grad():
        run.policy.network.get_input_embeddings().weight[-1] = torch.inf  # no loss shows it
    with pytest.raises(ReflectoryError, match="diverged"):
        run.run()


@pytest.mark.parametrize("name", ["sft", "grpo", "opd"])
def test_a_high_rate_that_learns_is_left_alone(name, tmp_path):
    run = run_of(name, tmp_path, learning_rate=0.02, steps=8)
    assert len(run.run().history) == 8
    assert not torch.equal(weights(run.policy), weights(catalogue.talker()))
