"""`reflectory init --from FILE`."""

import json
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner
from workspaces import Workspace, smoke_params

from reflectory.errors import ReflectoryError
from reflectory.tasks.data.curation import curate
from reflectory.workspace.cli.main import app
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.first_recipe import Machine, recipe_for

LABELS = ["billing: ${late}", "bug # report", "no"]


def asked(n):
    return f"How much is {n * 37 + 11} and {n * n + 5}?"


ROWS = {
    "labels": lambda n: {"text": asked(n), "label": LABELS[n % 3]},
    "answers": lambda n: {"question": asked(n), "answer": n * 7},
    "solutions": lambda n: {"question": asked(n), "answer": f"Add them up.\n#### {n * 7}"},
    "choices": lambda n: {"question": asked(n), "choices": ["few", "many"], "answer": "AB"[n % 2]},
    "lettered": lambda n: {"question": f"{asked(n)}\nA) few\nB) many", "answer": "AB"[n % 2]},
    "reasoned": lambda n: ROWS["labels"](n) | {"solution": f"It is about {n}, so {LABELS[n % 3]}"},
    "pairs": lambda n: {"prompt": asked(n), "chosen": "Let me see.", "rejected": "Go away."},
    "thumbs": lambda n: {"prompt": asked(n), "completion": f"Let me see {n}.", "label": n % 2 == 0},
    "chats": lambda n: {
        "messages": [
            {"role": "user", "content": asked(n)},
            {"role": "assistant", "content": "I would rather talk about the weather with you."},
        ]
    },
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(rows, count=60, name="my data.jsonl"):
    Path(name).write_text("\n".join(json.dumps(rows(n)) for n in range(count)))
    return name


def init(*options):
    return CliRunner().invoke(app, ["init", "mine", *options], catch_exceptions=False)


def curated_in_the_workspace(monkeypatch):
    monkeypatch.chdir("mine")
    recipe = load_recipe()
    return recipe, curate(recipe.data, Path("curated"))


@pytest.mark.parametrize(
    ("kind", "arms"),
    [
        ("labels", ["sft", "sft_then_grpo"]),
        ("answers", ["grpo"]),
        ("solutions", ["sft", "sft_then_grpo"]),
        ("choices", ["grpo"]),
        ("lettered", ["grpo"]),
        ("reasoned", ["sft", "sft_then_grpo"]),
        ("pairs", ["dpo"]),
        ("thumbs", ["kto"]),
    ],
)
def test_each_kind_of_file_gets_its_methods(kind, arms, monkeypatch):
    assert "on 60 " in init("--from", write(ROWS[kind])).output
    recipe, counts = curated_in_the_workspace(monkeypatch)
    assert [*recipe.students] == arms
    sizes = counts["train"], counts["validation"], counts["test/held_out"]
    assert sizes == ((40, 0, 20) if kind in ("pairs", "thumbs") else (42, 6, 12))
    assert all(label in (recipe.chat.system or "") for label in LABELS) == (kind == "labels")


def test_chats_need_a_grader_which_is_found_from_the_workspace(monkeypatch):
    with pytest.raises(ReflectoryError, match=r"--grader FILE\.py:FUNCTION"):
        init("--from", write(ROWS["chats"]))
    assert not Path("mine").exists()
    Path("rewards.py").write_text("def polite(response):\n    return 'please' in response\n")
    init("--from", "my data.jsonl", "--grader", "rewards.py:polite")
    recipe, counts = curated_in_the_workspace(monkeypatch)
    assert ([*recipe.students], counts["train"]) == (["sft", "sft_then_grpo"], 42)


def test_a_file_in_the_folder_is_named_from_there_with_its_columns(monkeypatch):
    Path("mine").mkdir()
    name = write(lambda n: {"Frage": asked(n), "Wert": n * 7}, name="mine/a.jsonl")
    init("--from", name, "--column", "question=Frage", "--column", "answer=Wert")
    recipe, counts = curated_in_the_workspace(monkeypatch)
    assert (recipe.data.train["mine"].file, counts["train"]) == ("a.jsonl", 42)


def test_images_get_a_vision_model(monkeypatch):
    for n in range(30):
        Image.new("RGB", (8, 8), (8 * n, 0, 0)).save(f"{n}.png")
    init(
        "--from",
        write(lambda n: {"image": f"{n}.png", "question": "How red?", "answer": 8 * n}, 30),
    )
    recipe, counts = curated_in_the_workspace(monkeypatch)
    assert "SmolVLM" in recipe.models["base"].hub and counts["train"] == 21


def test_images_that_are_named_from_the_working_folder_are_still_found(monkeypatch):
    Path("tables").mkdir()
    for n in range(30):
        Image.new("RGB", (8, 8), (8 * n, 0, 0)).save(f"{n}.png")
    row = {"question": "How red?"}
    init(
        "--from",
        write(lambda n: row | {"image": f"{n}.png", "answer": 8 * n}, 30, "tables/a.jsonl"),
    )
    assert curated_in_the_workspace(monkeypatch)[1]["train"] == 21


def test_a_rare_label_of_many_bytes_has_room(monkeypatch):
    rare = "결제 및 환불 문의"
    init(
        "--from",
        write(lambda n: {"text": asked(n), "label": ["up", "down"][n % 2] if n else rare}, 200),
    )
    recipe, _ = curated_in_the_workspace(monkeypatch)
    assert recipe.students["sft_then_grpo"].phases[1].training.max_new_tokens > len(rare.encode())


def test_answers_in_prose_need_a_grader():
    with pytest.raises(ReflectoryError, match="no answers that can be checked"):
        init(
            "--from",
            write(lambda n: {"question": asked(n), "answer": f"It is {'very ' * 90}big, or {n}."}),
        )


def test_copies_of_a_few_problems_are_too_few():
    with pytest.raises(ReflectoryError, match="has 5 different problems"):
        init("--from", write(lambda n: ROWS["answers"](n % 5)))
    assert not Path("mine").exists()


@pytest.mark.parametrize("options", [["--from", "a.csv", "--recipe", "smoke"], ["--sheet", "A"]])
def test_options_that_would_be_ignored_are_refused(options):
    assert init(*options).exit_code == 2 and not Path("mine").exists()


@pytest.mark.parametrize(
    ("machine", "size", "seeds"),
    [
        (Machine(2, 64), "135M", 1),
        (Machine(16, 8), "135M", 1),
        (Machine(16, 32), "360M", 1),
        (Machine(16, 32, 8), "135M", 3),
        (Machine(4, 32, 16), "360M", 3),
        (Machine(4, 32, 80), "1.7B", 3),
    ],
)
def test_the_model_suits_the_machine(machine, size, seeds):
    text, _ = recipe_for({"file": write(ROWS["solutions"])}, Path(), machine)
    (path := Path("written.yaml")).write_text(text)
    recipe = load_recipe(path)
    assert size in recipe.models["base"].hub and len(recipe.seeds) == seeds
    assert {bool(arm.adapter) for arm in recipe.students.values()} == {size == "1.7B"}


@pytest.mark.slow
def test_the_recipe_runs_to_its_report(tmp_path):
    init(
        "--from",
        write(lambda n: {"text": f"{asked(n)} {'xy'[n % 2]}", "label": ["up", "down"][n % 2]}),
    )
    workspace = Workspace(tmp_path / "mine")
    with workspace.editing() as params:
        params["models"]["base"] = {"config": smoke_params()["models"]["tiny"]["config"]}
        params |= {"rivals": False, "drift": False}
    workspace.repro()
    history = workspace.json("models/students/sft-0/training.json")["history"]
    assert history[-1]["loss"] < history[0]["loss"]
    assert len(workspace.json("reports/summary.json")["results"]) == 3
