import errno
import os
import signal
from dataclasses import replace

import pytest
import tiny
import torch

from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import Sft
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Phase
from reflectory.training.settings import Checkpointing, Training, Validation
from reflectory.training.trainer import Trainer

# 12 problems at 4 a step: every third step is an epoch's edge.
TRAINING = Training(
    steps=4,
    prompts_per_step=4,
    learning_rate=1e-2,
    max_new_tokens=5,
    decay="cosine",
    updates_per_step=2,
)
TEACHERS = {"pair": tiny.model(seed=1), "pair_before": tiny.model(seed=2)}
DIRECT = DirectOpd(teacher="pair", rollouts=2, anchor_start=1, anchor_rate=0.2)
PHASES = [*DIRECT.phases(TRAINING), *DIRECT.phases(TRAINING), *Sft().phases(TRAINING)]


class Killed(BaseException):
    pass


def trainer(folder, phases=PHASES, every=1, seed=0, **options):
    resources, checkpointing = tiny.InMemory(**TEACHERS), Checkpointing(every_steps=every)
    return Trainer(
        tiny.model(),
        phases,
        tiny.PROBLEMS,
        resources,
        seed,
        Checkpoints(folder),
        checkpointing,
        **options,
    )


def weights(trained):
    return torch.nn.utils.parameters_to_vector(trained.policy.network.parameters())


def run_until(trained, steps):
    def kill(history):
        if len(history) > steps:
            raise Killed

    with pytest.raises(Killed):
        replace(trained, on_step=kill).run()


def finish(trained):
    outcome = trained.run()
    return outcome, weights(trained)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return finish(trainer(tmp_path_factory.mktemp("undisturbed"), every=None))


@pytest.mark.parametrize("steps", [1, 3, 4, 6, 8, 11])
def test_resuming_gives_the_same_weights_bit_for_bit(steps, undisturbed, tmp_path):
    run_until(trainer(tmp_path), steps)
    outcome, resumed = finish(trainer(tmp_path))
    assert outcome.resumed_from == steps
    assert torch.equal(resumed, undisturbed[1])
    assert [row["loss"] for row in outcome.history] == [
        row["loss"] for row in undisturbed[0].history
    ]


def test_being_killed_again_and_again_changes_nothing(undisturbed, tmp_path):
    for steps in (4, 5, 7, 8, 10):
        run_until(trainer(tmp_path, every=3), steps)
    assert torch.equal(finish(trainer(tmp_path, every=3))[1], undisturbed[1])
    assert len(list(tmp_path.glob("weights-*"))) == 1


def test_another_seed_gives_other_weights(undisturbed, tmp_path):
    assert not torch.equal(finish(trainer(tmp_path, seed=1))[1], undisturbed[1])


def test_each_phase_has_a_fresh_anchor(undisturbed):
    assert {undisturbed[0].history[step]["anchor_weight"] for step in (0, 4)} <= {0.8, 1.2}


@pytest.mark.parametrize("steps", [5, 12])
def test_sigterm_saves_and_stops(steps, undisturbed, tmp_path):
    def terminate(history):
        if len(history) == steps:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(ReflectoryError, match=f"step {steps} saved"):
        trainer(tmp_path, every=None, on_step=terminate).run()
    outcome, resumed = finish(trainer(tmp_path, every=None))
    assert outcome.resumed_from == steps
    assert torch.equal(resumed, undisturbed[1])


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_in_the_middle_of_saving_keeps_the_last_checkpoint(
    failure, undisturbed, tmp_path, monkeypatch
):
    def save(tensors, file, real=torch.save):
        if "optimiser-3" in file.name:
            file.write(b"half")
            raise failure
        real(tensors, file)

    with monkeypatch.context() as patch, pytest.raises((Killed, ReflectoryError)) as raised:
        patch.setattr(torch, "save", save)
        trainer(tmp_path).run()
    assert raised.type is Killed or "No space left" in str(raised.value)
    outcome, resumed = finish(trainer(tmp_path))
    assert outcome.resumed_from == 2
    assert torch.equal(resumed, undisturbed[1])


@pytest.mark.parametrize("damaged", ["weights-3.pt", "optimiser-3.pt", "step-000000003.json"])
@pytest.mark.parametrize("cut", [True, False])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(
    damaged, cut, undisturbed, tmp_path
):
    run_until(trainer(tmp_path), 3)
    content = (tmp_path / damaged).read_bytes()
    (tmp_path / damaged).write_bytes(
        content[:99] if cut else content[:-900] + content[-900:].replace(b"a", b"b")
    )
    with pytest.raises(ReflectoryError, match=f"damaged.*{damaged}.*from step 2"):
        trainer(tmp_path).run()
    assert torch.equal(finish(trainer(tmp_path))[1], undisturbed[1])


def test_a_loss_that_is_not_finite_stops_before_the_update(tmp_path):
    def term(batch):
        scale = torch.nan if batch.step.number == 2 else 1.0
        return Signal("odd", lambda policy, _: scale * policy.sampled, batch.mask)

    failing = trainer(
        tmp_path, [Phase("odd", lambda setup: Objective(setup.problems, (term,)), TRAINING)]
    )
    with pytest.raises(ReflectoryError, match="at step 3: loss is nan"):
        failing.run()
    assert weights(failing).isfinite().all()
    assert Checkpoints(tmp_path).latest().step == 2


@pytest.mark.parametrize(("keep", "kept_step"), [("best", 2), ("last", 6)])
def test_validation_chooses_the_weights_that_are_kept_also_after_a_resume(
    keep, kept_step, tmp_path
):
    def phase(reply, steps):
        problems = [Problem("Say it.", solution=reply)]
        training = Training(steps=steps, learning_rate=0.03, max_new_tokens=4, updates_per_step=8)
        return Phase(
            "sft", lambda setup: Sft().objective(replace(setup, problems=problems)), training
        )

    def make(folder, phases):
        asked = {"validation_problems": [Problem("Say it.", "7")]}
        return trainer(folder, phases, validation=Validation(every_steps=2, keep=keep), **asked)

    phases = [phase("7", 2), phase("8", 4)]
    run_until(make(tmp_path / "a", phases), 4)
    outcome, kept = finish(make(tmp_path / "a", phases))
    assert [row.get("validation/accuracy") for row in outcome.history] == [
        None,
        1,
        None,
        0,
        None,
        0,
    ]
    assert outcome.kept_step == kept_step
    assert torch.equal(kept, finish(make(tmp_path / "b", phases[:1]))[1]) == (keep == "best")


def test_validation_is_no_part_of_a_steps_cost(tmp_path):
    phases = Sft().phases(Training(steps=2))
    asked = {"validation_problems": [Problem("Say it.", "7")], "validation": Validation()}
    last = trainer(tmp_path, phases, **asked).run().history[-1]
    assert "validation/accuracy" in last and "tokens/sampled" not in last


def test_grpo_learns_to_earn_its_reward(tmp_path):
    policy = tiny.constant_model([0.2, 0.4, 0.4])
    phases = Grpo(rollouts=16).phases(
        Training(steps=25, prompts_per_step=2, learning_rate=0.1, max_new_tokens=2)
    )
    history = (
        Trainer(policy, phases, [Problem("a", "a")], tiny.InMemory(), 0, Checkpoints(tmp_path))
        .run()
        .history
    )
    assert sum(row["reward"] for row in history[-8:]) / 8 > 0.17  # 0.08 at first; at best 0.25
    assert policy.network.lm_head.bias[:3].softmax(-1)[1] < 0.1


def test_distillation_learns_from_prompts_without_answers(tmp_path):
    policy, resources = (
        tiny.constant_model([0.5, 0.3, 0.2]),
        tiny.InMemory(t=tiny.constant_model([0.2, 0.2, 0.6])),
    )
    phases = Opd(teacher="t").phases(
        Training(steps=60, learning_rate=0.1, decay="linear", max_new_tokens=1)
    )
    Trainer(policy, phases, [Problem("a")], resources, 0, Checkpoints(tmp_path)).run()
    tiny.assert_close(policy.network.lm_head.bias[:3].softmax(-1), [0.2, 0.2, 0.6], 0.05)
    with pytest.raises(ReflectoryError, match="grpo needs answers"):
        tiny.objective_of(Grpo(), policy, [Problem("a")])
