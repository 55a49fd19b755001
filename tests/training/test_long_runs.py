"""Extending a run, epochs, kept models, Ctrl-C and the console."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import catalogue
import pytest
import tiny
import torch
from tiny_runs import BASE, OPD, interrupt_at, outcome, resumed_from, scaled, trainer
from transformers import AutoModelForCausalLM

from reflectory.engine import distributed
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.methods.arms import Arm
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import Sft
from reflectory.runs.run import run_training
from reflectory.tasks.problems import Problem
from reflectory.training.finished_runs import keep_only
from reflectory.training.objective import Phase
from reflectory.training.replies import reply_lines
from reflectory.training.schedule import plan_phases
from reflectory.training.settings import Checkpointing, Compute, Logging, Training, Validation
from reflectory.training.trainer import train_and_save
from reflectory.workspace.stages.distributed_launch import distributed_run, launch


def opd(folder, steps, options=None, **training):
    return trainer(folder, (OPD.phases, {"steps": steps, **training}), **options or {})


@pytest.mark.parametrize(
    ("training", "before", "after", "expected"),
    [
        ({}, 3, 5, 3),
        ({"learning_rate": 1e-5}, 2, 3, 2),  # only the last step is checked for divergence
        ({"warmup_steps": 3}, 2, 4, 2),
        ({"warmup_steps": 2, "decay": "linear"}, 2, 4, 2),  # the decay had not begun
        ({"token_budget": 70}, 1, 4, 1),
        ({"decay": "cosine"}, 2, 3, 0),
        ({}, 3, 2, 0),
        ({"decay": "cosine"}, 2, 2, 2),
    ],
)
def test_a_changed_length_gives_the_run_of_that_length(
    training, before, after, expected, tmp_path, capsys
):
    assert resumed_from(partial(opd, **training), before, after, tmp_path) == expected
    said = capsys.readouterr().err
    assert said.count("Training from the start") == (expected == 0)
    assert ("decay depends" in said) == (expected == 0 and "decay" in training)


OWN_METHODS = {
    "never": lambda t: [Phase("own", scaled(lambda s: s.training.temperature), t)],
    "in a step": lambda t: [Phase("own", scaled(lambda s: s.number / s.training.steps + 1), t)],
    "in a dump": lambda t: [Phase("own", scaled(lambda s: s.training.model_dump()["steps"]), t)],
    "in a copy": lambda t: [Phase("own", scaled(lambda s: s.aside({}).training.steps), t)],
    "in planning": lambda t: [Phase("own", scaled(lambda _, n=t.steps: n), t)],
    "in a closure": lambda t: [Phase("own", scaled(lambda _: t.steps), t)],
    "for a fixed phase": lambda t: [
        Phase("own", scaled(lambda _, n=t.steps: n), Training(**BASE, steps=1))
    ],
}


@pytest.mark.parametrize("reads", OWN_METHODS)
def test_a_users_method_goes_on_only_if_it_never_read_the_length(reads, tmp_path):
    def make(folder, steps):
        return trainer(folder, (OWN_METHODS[reads], {"steps": steps}))

    assert resumed_from(make, 2, 3, tmp_path) == (2 if reads == "never" else 0)


@pytest.mark.parametrize(("after", "expected"), [((2, 3), 4), ((3, 2), 0), ((1, 3), 0)])
def test_only_the_last_phase_can_be_extended(after, expected, tmp_path):
    def make(folder, steps):
        first = Sft().phases, {"steps": steps[0], "decay": "linear"}
        return trainer(folder, first, (OPD.phases, {"steps": steps[1]}))

    assert resumed_from(make, (2, 2), after, tmp_path) == expected


@pytest.mark.parametrize("every_steps", [None, 2])
def test_the_last_steps_validation_leaves_no_trace_in_a_longer_run(every_steps, tmp_path):
    """The short run ends on its best step, which the longer run does not validate."""

    def teach(reply):
        problems = [Problem("Say it.", solution=reply)]
        return lambda t: [Phase("sft", lambda s: Sft().objective(s.on(problems)), t)]

    def make(folder, steps):
        hard = {"learning_rate": 0.03, "prompts_per_step": 8, "updates_per_step": 8}
        return trainer(
            folder,
            (teach("7"), hard | {"steps": 2}),
            (teach("8"), hard | {"steps": steps, "warmup_steps": 200}),
            validation=Validation(every_steps=every_steps, keep="best"),
            validation_problems=[Problem("Say it.", "7")],
        )

    seen = []
    short = replace(make(tmp_path / "short", 1), on_step=lambda rows: seen.append({**rows[-1]}))
    assert (short.run().kept_step, len(seen), seen[-1]["validation/accuracy"]) == (3, 3, 1)
    assert resumed_from(make, 1, 3, tmp_path) == 3


@pytest.mark.slow
def test_every_method_is_extended_exactly_or_trained_afresh(tmp_path):
    kinds = {True: catalogue.games(), False: catalogue.questions()}
    materials = {k: (p, catalogue.resources_for(p, tmp_path / str(k))) for k, p in kinds.items()}

    def make(name, folder, steps):
        training = catalogue.TRAINING.model_copy(update={"steps": steps, "decay": "none"})
        material = materials[name in catalogue.NEED_EPISODES]
        phases = plan_phases(catalogue.method(name).phases, training, len(material[0]))
        return replace(catalogue.trainer(phases, *material, folder), checkpointing=Checkpointing())

    afresh = {
        name
        for name in catalogue.SETTINGS
        if not resumed_from(partial(make, name), 1, 2, tmp_path / "runs" / name)
    }
    assert afresh == {
        *("copd", "heal", "pre_dpo"),
        *("loss_smoothing", "reflect_rl", "reflect_r1", "reopold", "step_opsd"),
        "imagine_then_plan",
    }


def test_an_unfinished_run_survives_an_edit_that_is_undone(tmp_path):
    make = partial(opd, tmp_path / "run", decay="linear")
    with pytest.raises(KeyboardInterrupt):
        make(4, {"on_step": interrupt_at(2)}).run()
    assert make(3).run().resumed_from == 0
    assert outcome(make(4)) == (2, outcome(opd(tmp_path / "whole", 4, decay="linear"))[1])


def test_an_interrupted_run_can_be_ended_where_it_stands(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        opd(tmp_path / "run", 9, {"on_step": interrupt_at(2)}).run()
    assert outcome(opd(tmp_path / "run", 2)) == (2, outcome(opd(tmp_path / "whole", 2))[1])
    assert opd(tmp_path / "run", 3).run().resumed_from == 2


def test_a_finished_run_keeps_one_checkpoint_within_the_limit(tmp_path, capsys):
    def kept(name, **settings):
        opd(tmp_path / name, 3, {"checkpointing": Checkpointing(every_steps=1, **settings)}).run()
        keep_only(tmp_path / name)
        return sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.pt"))

    assert kept("a") == ["a/optimiser-3.pt", "a/weights-3.pt"]
    assert kept("b", finished_gb=0) == []
    assert opd(tmp_path / "b", 4).run().resumed_from == 0
    assert "did not fit in `checkpoints.finished_gb`" in capsys.readouterr().err


def test_an_epoch_is_a_pass_over_what_the_objective_trains_on(tmp_path):
    def five_problems(training):
        return [Phase("sft", lambda s: Sft().objective(s.on(s.problems[:5])), training)]

    def make(folder, epochs):
        return trainer(folder, (five_problems, {"epochs": epochs}))

    assert resumed_from(make, 1, 2, tmp_path) == 3  # 5 problems, at 2 a step
    by_steps = trainer(tmp_path / "steps", (five_problems, {"steps": 5}))
    assert outcome(by_steps)[1] == outcome(make(tmp_path / "changed", 2))[1]
    train_and_save(make(tmp_path / "changed", 2), tmp_path / "model")
    assert json.loads((tmp_path / "model/training.json").read_text())["phases"][0]["steps"] == 5


def test_a_method_that_cuts_its_steps_gets_them_from_the_arms_problems():
    training = {"epochs": 1.1, "prompts_per_step": 10}
    arm = Arm(start="m", method={"name": "heal", "repairs": "r"}, training=training)
    assert [phase.training.steps for phase in arm.expanded_phases(100)] == [3, 4, 4]


@pytest.mark.parametrize("length", [{}, {"steps": 1, "epochs": 1}])
def test_training_has_exactly_one_length(length):
    with pytest.raises(ValueError, match="one of: steps, epochs"):
        Training(**length)


def test_kept_models_load_and_are_validated_and_survive_an_extension(tmp_path):
    options = {"validation": Validation(), "validation_problems": tiny.PROBLEMS[:2]}
    make = partial(opd, tmp_path / "state", options=options, keep_every_steps=2)
    train_and_save(make(3), tmp_path / "first")
    result = train_and_save(make(5), out := tmp_path / "second")
    assert result.kept_models == {step: out / f"checkpoints/step-{step}" for step in (2, 4)}
    validated = [n for n, row in enumerate(result.history, 1) if "validation/accuracy" in row]
    assert (result.resumed_from, validated) == (3, [2, 4, 5])
    (short := opd(tmp_path / "short", 2)).run()
    kept = AutoModelForCausalLM.from_pretrained(result.kept_models[2])
    assert all(map(torch.equal, kept.parameters(), short.policy.network.parameters()))
    train_and_save(make(2), out)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-2"]


def test_an_adapter_is_extended_and_its_kept_models_are_merged(tmp_path):
    save_folder(tiny.network(), tiny.shared_tokenizer(), tmp_path / "start")

    def train(name, steps):
        training = BASE | {"steps": steps, "keep_every_steps": 1}
        result = run_training(
            Arm(start="start", method="sft", training=training, adapter={"rank": 2}),
            tiny.PROBLEMS,
            Resources({"start": tmp_path / "start"}, ChatSettings()),
            seed=0,
            output_dir=tmp_path / name,
            checkpoint_dir=tmp_path / ".checkpoints" / name,
            checkpointing=Checkpointing(),
        )
        folders = [*result.kept_models.values(), tmp_path / name]
        return result.resumed_from, [(one / "model.safetensors").read_bytes() for one in folders]

    first, _ = train("extended", 1)[1]
    step, models = train("extended", 2)
    assert (step, models) == (1, train("whole", 2)[1])
    assert first == models[0] != models[1] == models[2]


def test_ctrl_c_saves_and_gives_the_handler_back(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        opd(tmp_path / "run", 3, {"on_step": interrupt_at(2)}).run()
    assert signal.getsignal(signal.SIGINT) is handler
    assert outcome(opd(tmp_path / "run", 3)) == (2, outcome(opd(tmp_path / "whole", 3))[1])


@pytest.mark.parametrize("while_saving", [False, True])
def test_a_second_ctrl_c_stops_at_once_and_leaves_the_last_checkpoint(
    while_saving, tmp_path, monkeypatch
):
    def save(tensors, file, real=torch.save):
        if "optimiser-3" in file.name:
            file.write(b"half")
            os.kill(os.getpid(), signal.SIGINT)
        real(tensors, file)

    options = {"checkpointing": Checkpointing(every_steps=2)}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save)
        opd(tmp_path, 4, options | {"on_step": interrupt_at(3, 2 - while_saving)}).run()
    assert opd(tmp_path, 4).run().resumed_from == 2


def test_the_console_shows_metrics_and_replies_and_changes_nothing(tmp_path, capsys):
    grpo = Grpo(rollouts=2, kl=0.1).phases, {"steps": 3}
    quiet = outcome(trainer(tmp_path / "quiet", grpo))
    lines = capsys.readouterr().err.splitlines()
    assert "step 1/3" in lines[0] and "step 3/3" in lines[-1] and "Reply" not in str(lines)
    for word in ("reward", "length", "entropy", "KL to reference", "clipped", "left"):
        assert word in lines[0]

    logging = Logging(every_steps=1, replies_every_steps=3)
    assert outcome(trainer(tmp_path / "loud", grpo, logging=logging)) == quiet
    said = capsys.readouterr().err
    assert "step 2/3" in said and "  Reply (reward " in said
    replies = trainer(tmp_path / "loud", grpo).run().replies
    assert {reply["step"] for reply in replies} == {1, 3}


def test_a_reply_cannot_steer_the_terminal():
    text = "\x1b[2J[bold]a\rb\x9b\u202e\nError: 数"
    assert reply_lines({"question": "q", "reply": text, "reward": None}).splitlines() == [
        "  Prompt: q",
        r"  Reply: \x1b[2J[bold]a\rb\x9b\u202e",
        "    | Error: 数",
    ]


def extend_in_two_processes(folder):
    """Only one of them gets the Ctrl-C."""
    compute = Compute(processes=2, strategy="fsdp2")

    def make(name, steps, **options):
        return opd(folder / name, steps, {"compute": compute, **options}, keep_every_steps=1)

    with distributed_run(compute, "same"):
        make("extended", 1).run()
        with pytest.raises(KeyboardInterrupt):
            make("extended", 3, on_step=interrupt_at(2, times=distributed.rank())).run()
        for name in ("extended", "whole"):
            train_and_save(make(name, 3), folder / "models" / name)


@pytest.mark.slow
def test_several_processes_stop_and_go_on_together(tmp_path):
    paths = [str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=600)
    extended, whole = (
        [file.read_bytes() for file in sorted((tmp_path / "models" / name).rglob("*.safetensors"))]
        for name in ("extended", "whole")
    )
    assert extended == whole and len(whole) == 4 and len(set(whole)) == 3
    description = json.loads((tmp_path / "models/extended/training.json").read_text())
    assert description["resumed_from"] == 2


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(launch(Compute(processes=2), sys.argv))
    extend_in_two_processes(Path(sys.argv[1]))
