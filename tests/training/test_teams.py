"""Two CPU processes against one. This file is also the script that those processes run."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import catalogue
import pytest
import tiny
import torch

from reflectory.engine import distributed
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.tasks.graders.functions import FunctionGrader
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Checkpointing, Compute, Training, Validation
from reflectory.training.step import accumulate_gradients
from reflectory.training.trainer import Trainer, make_learner
from reflectory.workspace.stages.distributed_launch import distributed_run, launch

STRATEGIES = ("ddp", "fsdp2")
METHODS = {
    "grpo": Grpo(rollouts=3, kl=0.1),
    "opd": Opd(teacher="t", tokens="sampled"),
    "direct_opd": DirectOpd(teacher="t"),
    "opd_on_chunks": Opd(teacher="other_family"),
}
# With three prompts the processes' shares are uneven, and with one the second has none.
CASES = [(name, prompts) for name in METHODS for prompts in (3, 1)]


def teachers():
    other = tiny.model(seed=3, tokenizer=tiny.new_tokenizer(280))
    return {"t": tiny.model(seed=1), "t_before": tiny.model(seed=2), "other_family": other}


def one_update(name, prompts, compute):
    policy = tiny.model(tie_word_embeddings=True)
    policy.chat.stop_ids += tuple(range(20, 50))
    learner = make_learner(policy, compute)
    objective = tiny.objective_of(METHODS[name], policy, **teachers())
    step = tiny.step_for(policy, prompts_per_step=prompts, micro_batch_tokens=40)
    lesson = objective.loss_batch(step, tiny.rewarded(objective.collect(step)))
    loss = accumulate_gradients(learner, [lesson])["loss"]
    norm = learner.clip_gradients(0.1)
    # Adam would hide a gradient of the wrong size.
    learner.optimizer = torch.optim.SGD(learner.parameters.values())
    before = weights(policy)
    learner.update(learning_rate=1.0)
    return lesson.batch.tokens, loss, norm, weights(policy) - before


def weights(policy):
    return torch.cat([weight.detach().flatten() for weight in policy.network.parameters()])


def train(folder, compute, stop_after=None, dtype=torch.float32):
    def stop(history):
        if len(history) == stop_after:
            raise InterruptedError

    training = Training(steps=3, prompts_per_step=3, learning_rate=1e-3, max_new_tokens=5)
    policy = tiny.model()
    policy.dtype = dtype
    trainer = Trainer(
        policy,
        METHODS["direct_opd"].phases(training) * 2,
        tiny.PROBLEMS,
        tiny.InMemory(**teachers()),
        0,
        Checkpoints(folder),
        Checkpointing(every_steps=1),
        Validation(every_steps=2, keep="best"),
        tiny.PROBLEMS[:1],
        compute=compute,
    )
    if stop_after:
        with pytest.raises(InterruptedError):
            replace(trainer, on_step=stop).run()
        return train(folder, compute, dtype=dtype)
    return trainer.run(), weights(policy)


def gradients_of_every_method(materials):
    """On episodes, for those that can play them."""
    methods = {name: catalogue.method(name) for name in catalogue.SETTINGS if name != "copd"}
    return {
        name: catalogue.first_step(method, *materials[method.plays_episodes])[2]
        for name, method in methods.items()
    }


def mine_materials(folder):
    kinds = {True: catalogue.games(), False: catalogue.questions()}
    return {k: (p, catalogue.resources_for(p, folder / str(k))) for k, p in kinds.items()}


def errors_of_a_team(folder):
    """What each process says when only the second one's grader fails, and when a run diverges."""
    file = folder / f"grader_{distributed.rank()}.py"
    file.write_text(f"def check(response):\n    return 1 / {1 - distributed.rank()}\n")
    grader = FunctionGrader(function=f"{file}:check").stored
    graded = [replace(problem, grader=grader) for problem in tiny.PROBLEMS]
    cases = {
        "grader": (graded, Training(steps=9, prompts_per_step=4, max_new_tokens=12), "ddp"),
        "briefly": (graded, Training(steps=1, prompts_per_step=2, max_new_tokens=12), "ddp"),
        **{s: (catalogue.questions(), Training(steps=1, learning_rate=99), s) for s in STRATEGIES},
    }
    errors = {}
    for name, (problems, training, strategy) in cases.items():
        run = catalogue.trainer(
            Grpo(rollouts=3).phases(training), problems, tiny.InMemory(), folder / name
        )
        with pytest.raises(ReflectoryError) as raised:
            replace(run, compute=Compute(processes=2, strategy=strategy)).run()
        errors[name] = distributed.all_gather_object(str(raised.value))
    return errors


def try_every_method(folder):
    materials = mine_materials(folder / str(os.getpid()))
    with distributed_run(Compute(processes=2), "same"):
        found = gradients_of_every_method(materials)
        distributed.once_per_machine(lambda: torch.save(found, folder / "found.pt"))


def work_as_a_team(folder):
    with distributed_run(Compute(processes=2), "same"):
        found = {"errors": errors_of_a_team(folder)}
        for strategy in STRATEGIES:
            compute = Compute(processes=2, strategy=strategy, activation_checkpointing=True)
            for case in CASES:
                found[strategy, *case] = distributed.all_gather_object(one_update(*case, compute))
            for name, options in {
                "whole": {},
                "resumed": {"stop_after": 5},
                "bf16": {"dtype": torch.bfloat16},
                "bf16 resumed": {"stop_after": 5, "dtype": torch.bfloat16},
            }.items():
                found[strategy, name] = train(folder / strategy / name, compute, **options)
        distributed.once_per_machine(lambda: torch.save(found, folder / "found.pt"))


def in_two_processes(work, folder):
    paths = [str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, __file__, work.__name__, folder]
    subprocess.run(command, env=environment, check=True, timeout=1200)
    return torch.load(folder / "found.pt", weights_only=False)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return in_two_processes(work_as_a_team, tmp_path_factory.mktemp("team"))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("name", "prompts"), CASES)
def test_the_update_equals_that_of_one_process(strategy, name, prompts, found):
    tokens, loss, norm, update = one_update(name, prompts, Compute())
    first, second = found[strategy, name, prompts]
    assert torch.equal(first[0], tokens)
    assert first[1:3] == pytest.approx((loss, norm), rel=1e-4, abs=1e-6)
    tiny.assert_close(first[3], update)
    assert torch.equal(first[3], second[3])


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("whole", "resumed"), [("whole", "resumed"), ("bf16", "bf16 resumed")])
def test_a_team_resumes_bit_for_bit(strategy, whole, resumed, found):
    outcome, trained = found[strategy, resumed]
    assert outcome.resumed_from == 4
    assert torch.equal(trained, found[strategy, whole][1])
    assert (trained != trained.bfloat16()).float().mean() > 0.95


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_team_logs_what_one_process_would(strategy, found, tmp_path):
    alone, together = train(tmp_path, Compute())[0], found[strategy, "whole"][0]
    for ours, theirs in zip(alone.history, together.history, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-2)


@pytest.mark.slow
def test_every_method_finds_the_gradient_that_one_process_does(tmp_path):
    together = in_two_processes(try_every_method, tmp_path)
    for name, alone in gradients_of_every_method(mine_materials(tmp_path)).items():
        difference = (together[name] - alone).abs().max()
        assert difference <= 1e-3 * alone.abs().max(), name


@pytest.mark.parametrize("case", ["grader", "briefly", *STRATEGIES])
def test_all_processes_stop_together_with_the_cause(case, found):
    first, second = found["errors"][case]
    assert first == second
    assert ("diverged" if case in STRATEGIES else "ZeroDivisionError") in first


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(launch(Compute(processes=2), sys.argv))
    globals()[sys.argv[1]](Path(sys.argv[2]))
