"""`reflectory.train`, as a notebook calls it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import catalogue
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import free_port

import reflectory
from reflectory import ReflectoryError, api, evaluate, train
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.resources import Resources
from reflectory.methods.arms import Student
from reflectory.methods.base import all_methods
from reflectory.mining.new_problems import reserved_in
from reflectory.runs.arguments import TrainingKeys
from reflectory.runs.evaluating import EvaluationKeys
from reflectory.runs.run import run_training
from reflectory.tasks.problems import Problem

ROWS = [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(6)]
BRIEF = {"steps": 3, "prompts_per_step": 2, "learning_rate": 1e-2, "max_new_tokens": 12}


def even(response):
    return len(response) % 2 == 0


@pytest.fixture
def run(start):
    def run(out="out", problems=ROWS, reward=even, model=start, **changes):
        options = {"method": {"name": "grpo", "rollouts": 4}, **BRIEF, **changes}
        return train(model, problems, reward, output_dir=out, **options)

    return run


def weights(folder):
    found = load_file(Path(folder, "model.safetensors"))
    return torch.cat([found[name].flatten() for name in sorted(found)])


def interrupt(metrics):
    if metrics["step"] == 2:
        raise KeyboardInterrupt


def interrupted(run, **changes):
    with pytest.raises(KeyboardInterrupt):
        run(on_step=interrupt, checkpoints={"every_steps": 1}, **changes)


def test_it_saves_a_model_that_transformers_loads_and_nothing_else(run, start):
    trained = run()
    assert [path.name for path in Path().iterdir()] == ["out"]
    assert (len(trained.history), trained.resumed_from, trained.kept_step) == (3, 0, 3)
    assert 0 < trained.history[0]["reward"] < 1
    assert not weights(trained).equal(weights(start))
    AutoModelForCausalLM.from_pretrained(trained)
    assert AutoTokenizer.from_pretrained(trained.folder).chat_template


def test_a_function_gives_the_weights_that_a_stage_gets_with_it_as_a_grader(run, start):
    problems = catalogue.questions()
    run_training(
        Student(start="start", method={"name": "grpo", "rollouts": 4}, training=BRIEF),
        problems,
        Resources({"start": start}, ChatSettings()),
        seed=0,
        output_dir=Path("stage"),
        checkpoint_dir=Path("checkpoints"),
        checkpointing=api.Checkpointing(),
    )
    assert weights(run(problems=problems)).equal(weights("stage"))


def test_it_resumes_exactly_even_if_the_reward_counts_its_calls(run):
    calls = []

    def counting(response):
        calls.append(response)
        return even(response)

    interrupted(run, reward=counting)
    resumed = run(reward=counting, micro_batch_tokens=2048)
    assert resumed.resumed_from == 1
    assert weights(resumed).equal(weights(run("whole")))


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": lambda response: len(response) % 2 == 1},
        {"problems": [*ROWS[:-1], {**ROWS[-1], "answer": 0}]},
        {"method": {"name": "grpo", "rollouts": 3}},
        {"learning_rate": 2e-2},
        {"seed": 1},
        {"chat": {"system": "Be brief."}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_another_call_does_not_resume(run, changes):
    interrupted(run)
    assert run(**changes).resumed_from == 0


@pytest.mark.slow
def test_a_start_that_has_changed_does_not_resume(run, start):
    shutil.copytree(start, "model")
    interrupted(run, model="model")
    shutil.copy(run("other", steps=1).folder / "model.safetensors", "model")
    assert run(model="model").resumed_from == 0


def test_a_finished_run_is_returned_extended_or_replaced_on_request(run):
    first = run(steps=2, keep_every_steps=1)
    again = run(steps=2, keep_every_steps=1, on_step=pytest.fail)
    assert (again.history, again.resumed_from) == (first.history, 2)
    longer = run(keep_every_steps=1)
    assert longer.resumed_from == 2
    assert weights(longer).equal(weights(run("whole")))
    assert weights(longer.kept_models[1]).equal(weights(run("one", steps=1)))
    for changes, named in [({"steps": 1}, "length"), ({"seed": 1}, "seed")]:
        with pytest.raises(ReflectoryError, match=f"differed in its {named}.*overwrite=True"):
            run(keep_every_steps=1, **changes)
    assert not weights(run(seed=1, overwrite=True)).equal(weights("whole"))
    assert not run(seed=1).kept_models
    assert run(seed=1, overwrite=True, checkpoints={"finished_gb": 0}).resumed_from == 0
    assert not [*Path("out").rglob("*.pt")]


def test_more_epochs_in_the_last_phase_go_on_exactly(start):
    brief = {key: value for key, value in BRIEF.items() if key != "steps"}
    rows = [{**row, "solution": "Two."} for row in ROWS[:2]]

    def run(out, epochs):
        phases = [
            {"method": "sft", "training": {"epochs": 1, **brief}},
            {"method": api.Grpo, "training": {"epochs": epochs, **brief}},
        ]
        return train(start, rows, even, phases=phases, output_dir=out)

    run("out", 1)
    longer = run("out", 2)
    assert (longer.resumed_from, len(longer.history)) == (2, 3)
    assert weights(longer).equal(weights(run("whole", 2)))


def test_a_result_that_was_replaced_is_not_taken_for_the_new_one(run):
    short, long = run(steps=1), run(steps=2)
    with pytest.raises(ReflectoryError, match="later call has replaced"):
        reflectory.compare(long, short, ROWS[:2], even, max_new_tokens=2)
    with pytest.raises(ReflectoryError, match="later call has replaced"):
        run("student", method={"name": "opd", "teacher": short})


def test_a_call_does_not_replace_a_model_that_it_reads(run):
    kept = run(steps=1, keep_every_steps=1).kept_models[1]
    with pytest.raises(ReflectoryError, match="needs files in `output_dir`"):
        run(model=kept, overwrite=True)
    run(steps=1, overwrite=True)
    assert not Path("out/checkpoints").exists()


def test_notes_beside_the_start_do_not_make_it_another_model(run):
    run(model=run("first", steps=1), steps=1)
    Path("first/results.json").write_text("{}")
    assert run(model="first", steps=2).resumed_from == 1


def test_an_unmerged_adapter_is_no_start_and_needs_its_own_base(run):
    adapter = run(model=run("base", steps=1), steps=1, adapter={"merge": False})
    with pytest.raises(ReflectoryError, match="holds only an adapter"):
        run("next", model=adapter, adapter={})
    evaluate(adapter, ROWS[:1], even, max_new_tokens=2)
    run("base", steps=2)
    with pytest.raises(ReflectoryError, match=r"is an adapter for .* has changed"):
        evaluate(adapter, ROWS[:1], even)


def test_a_users_files_are_never_replaced(run, start):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    Path("out/config.json").write_text("mine")
    with pytest.raises(ReflectoryError, match=r"config\.json is not as Reflectory wrote it"):
        run(overwrite=True)
    Path("out/config.json").rename("out/README.md")
    run(steps=1)
    with pytest.raises(ReflectoryError, match=r"result-.*would have replaced your README\.md"):
        run(steps=1, adapter={"merge": False}, overwrite=True)  # peft writes a README.md
    assert [*Path("out").glob("result-*/adapter_config.json")]
    Path("out/chat_template.jinja").write_text("mine")
    with pytest.raises(ReflectoryError, match=r"chat_template\.jinja is not as Reflectory"):
        run(overwrite=True)
    for name in ("notes.txt", "README.md", "chat_template.jinja"):
        assert Path("out", name).read_text() == "mine"
    with pytest.raises(ReflectoryError, match="`output_dir` is the folder of"):
        run(start, overwrite=True)


def test_a_users_list_of_ids_is_refused_before_any_training(run):
    Path("out").mkdir()
    Path("out/problem_ids.txt").write_text("mine")
    with pytest.raises(ReflectoryError, match=r"problem_ids\.txt is not as Reflectory wrote it"):
        run(on_step=pytest.fail)
    assert Path("out/problem_ids.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("method", "adapter", "given", "rate"),
    [
        ("grpo", None, {}, 1e-6),
        ("grpo", {}, {}, 1e-5),
        ("sft", None, {}, 1e-5),
        ({"name": "loss_smoothing", "host": "sft", "fades_out": "grpo"}, None, {}, 1e-5),
        ({"name": "heal", "repairs": "mined"}, None, {}, 1e-5),
        ("sft", {"rank": 2}, {}, 1e-4),
        ("sft", {"rank": 2}, {"learning_rate": 1e-6}, 1e-6),
    ],
)
def test_imitation_and_adapters_have_higher_default_rates(method, adapter, given, rate):
    phase = {"method": method, "training": {"steps": 1, **given}}
    for how in (phase, {"phases": [phase]}):
        arm = Student(start="m", **how, adapter=adapter)
        again = Student.model_validate(arm.model_dump(exclude_none=True))
        assert {one.expanded_phases()[0].training.learning_rate for one in (arm, again)} == {rate}


def test_no_copy_of_a_validation_problem_is_made_up(run, monkeypatch):
    def objective(method, setup, real=api.Grpo.objective):
        guards.append(reserved_in(setup.resources))
        return real(method, setup)

    guards = []
    monkeypatch.setattr(api.Grpo, "objective", objective)
    run(steps=1, validation_problems=ROWS[:1])
    objections = [guards[0].objection_to(Problem(row["prompt"])) for row in ROWS[:2]]
    assert [*map(bool, objections)] == [True, False]


def test_an_adapter_with_validation(run, start):
    options = {"validation_problems": ROWS[:2], "validation": {"every_steps": 1, "keep": "best"}}
    trained = run(adapter={"rank": 2}, **options)
    accuracies = [step["validation/accuracy"] for step in trained.history]
    assert accuracies[trained.kept_step - 1] == max(accuracies)
    config = json.loads((trained.folder / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (2, str(start))
    assert evaluate(trained, ROWS[:2], even, max_new_tokens=12).accuracy == max(accuracies)


@pytest.mark.slow
def test_a_subclass_from_a_notebook_trains_and_its_code_counts(run):
    def cell(deviation):
        variables = {"__name__": "__main__"}
        exec(
            "from reflectory.api import Grpo, group_advantages\nclass Mine(Grpo):\n"
            "    def advantage(self, batch):\n"
            "        rewards = [t.reward for t in batch.trajectories]\n"
            f"        return group_advantages(batch, rewards, {deviation!r})",
            variables,
        )
        return variables["Mine"](rollouts=4)

    interrupted(run, method=cell("none"))
    interrupted(run, out="edited", method=cell("none"))
    assert run("edited", method=cell("sample")).resumed_from == 0
    mine = run(method=cell("none"))
    assert mine.resumed_from == 1
    assert weights(mine).equal(weights(run("named", method=api.Grpo(rollouts=4, std="none"))))


def test_parts_of_a_reward_get_curves(run):
    [step] = run(reward=lambda response, truncated: {"score": 3, "size": 2}, steps=1).history
    assert (step["reward"], step["reward/size"]) == (3, 2)


def test_a_prompt_with_no_room_for_its_reply_is_left_out(run, capsys):
    run(problems=[ROWS[0], {"prompt": "Why? " * 3000, "answer": 1}], steps=1)
    assert "1 as too_long" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_steps": 3}, "no argument 'max_steps'. Use `steps`"),
        ({"save_steps": 3}, "Use checkpoints="),
        ({"teacher": "t"}, "Use the method's `teacher`"),
        ({"phases": [{"method": "sft"}]}, "each phase has its own"),
        ({"on_step": [print]}, "`on_step` must be one function"),
        ({"reward": lambda response, prompt: 1}, r'row\["prompt"\]'),
        ({"learning_rat": 3}, "Did you mean 'learning_rate'"),
        ({"steps": -1}, "training.steps: .*greater than 0"),
        ({"method": "gpro"}, "Did you mean 'grpo'"),
        ({"method": "opd"}, "`teacher` is missing"),
        ({"method": {"name": "opd", "teacher": "./gone"}}, "method.teacher`: There is no folder"),
        ({"method": {"name": "dpo", "pairs": "."}}, r'not a folder that mine\("pairs"'),
        ({"model": Path("gone")}, "there is no folder"),
        ({"model": "."}, "holds no model"),
        ({"model": torch.nn.Linear(1, 1)}, "not a Linear.*save_pretrained"),
        ({"problems": []}, "`problems` is empty"),
        ({"reward": lambda respones: 1}, "Did you mean 'response'"),
        ({"reward": "exct"}, "`reward` needs correcting"),
        ({"reward": [even, 0.5]}, "`reward` lists 0.5"),
        ({"validation": {}}, "needs `validation_problems`"),
        ({"compute": {"processes": 2}}, "torchrun --nproc-per-node 2"),
        ({"precision": "fp8"}, "`precision` needs correcting"),
        ({"max_new_tokens": 10**6}, "leaves no room for a prompt"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mistake_names_its_cause_and_writes_nothing(run, changes, message):
    with pytest.raises(ReflectoryError, match=message):
        run(**changes)
    assert not [*Path().iterdir()]


@pytest.mark.slow
def test_a_pair_needs_its_start(run, start):
    with pytest.raises(ReflectoryError, match=r"takes a pair.*teachers="):
        run(method=api.DirectOpd(teacher=start))
    shutil.copytree(start, "before")
    method = api.DirectOpd(teacher=run("after", model="before", steps=1))
    named = {"weak": {"before": "before", "after": "after"}}
    by_name = run("named", method=api.DirectOpd(teacher="weak"), teachers=named, steps=1)
    assert weights(run(method=method, steps=1)).equal(weights(by_name))
    shutil.copy("after/model.safetensors", "before")
    with pytest.raises(ReflectoryError, match="has changed since"):
        run("late", method=method)


def test_the_public_names_are_complete():
    assert set(all_methods().values()) <= {getattr(api, n) for n in api.__all__}
    assert all(getattr(reflectory, name) is getattr(api, name) for name in reflectory.__all__)
    assert TrainingKeys.__annotations__.keys() == api.Training.model_fields.keys()
    assert EvaluationKeys.__annotations__.keys() == api.Evaluation.model_fields.keys()


SCRIPT = """
import sys
import reflectory
assert "torch" not in sys.modules
from reflectory import compare, train
from reflectory.api import Grpo

class Mine(Grpo):
    rollouts: int = 2

WORDS = {"a", "e", "i", "o", "u"}
reward = lambda response: any(word in response for word in WORDS)

def stop(metrics):
    if metrics["step"] == 2 and sys.argv[2] == "stop":
        sys.exit()

rows, brief = ["One?", "Two?"], {"max_new_tokens": 6}
options = {"on_step": stop, "checkpoints": {"every_steps": 1}, **brief}
trained = train(sys.argv[1], rows, reward, method=Mine(), steps=2, output_dir="out", **options)
compare(trained, sys.argv[1], rows, reward, **brief)
assert trained.resumed_from == 1
assert not {"dvc", "mlflow", "prefect", "reflectory.workspace"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_a_script_resumes_in_a_new_process_and_imports_no_workspace_tool(start):
    for ending in ("stop", "finish"):
        subprocess.run([sys.executable, "-c", SCRIPT, start, ending], check=True)
    assert [path.name for path in Path().iterdir()] == ["out"]


SHARED = """
import sys
from reflectory import evaluate, train

rows, reward = ["One?", "Two?", "Three?"], lambda response: len(response) % 2
for steps in (1, 2):
    trained = train(sys.argv[1], rows, reward, steps=steps, max_new_tokens=8, output_dir="out")
assert (trained.resumed_from, len(trained.history)) == (1, 2)
assert len(evaluate(trained, rows, reward, max_new_tokens=8).replies) == 3
"""


@pytest.mark.slow
def test_two_processes_share_an_output_dir(start):
    """They get torchrun's variables. Its own server would listen on more than loopback."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SHARED, start],
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=400) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    AutoModelForCausalLM.from_pretrained("out")
