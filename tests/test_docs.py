"""What is generated is current, links lead somewhere, and the examples work."""

import json
import re
import shlex

import pytest
from blocks import CHECKOUT, all_blocks, meaning
from jsonschema import Draft7Validator
from reference import Reference
from ruamel.yaml import YAML
from schema import as_text, params_schema
from typer.main import get_command
from workspaces import smoke_params

from reflectory.methods.base import all_methods
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.problems import Problem
from reflectory.workspace.cli.main import app
from reflectory.workspace.config.params import parse
from reflectory.workspace.config.recipe import Recipe
from reflectory.workspace.scaffold import SCHEMA, recipes
from reflectory.workspace.scheduling.sweeps import overridden

PAGES = {
    path: path.read_text() for path in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]
}
EDITOR = Draft7Validator(json.loads((CHECKOUT / SCHEMA).read_text()))


def examples(kind):
    return [
        block for text in PAGES.values() for block in re.findall(f"```{kind}\n(.*?)```", text, re.S)
    ]


def test_the_generated_files_are_current():
    stale = [page.name for page, text in Reference().renewed().items() if text != PAGES[page]]
    stale += [SCHEMA] * (as_text(params_schema()) != (CHECKOUT / SCHEMA).read_text())
    assert stale == [], "run `make docs`"


def test_every_key_and_method_is_described():
    places, blocks = Reference().places, all_blocks().values()
    assert [
        name for name, method in all_methods().items() if places[method][1] != f"`{name}`"
    ] == []
    assert [b for b in blocks if not any(issubclass(placed, b) for placed in places)] == []
    keys = [(b, key) for b in blocks for key in b.model_fields if key not in ("kind", "task")]
    assert [(block, key) for block, key in keys if not meaning(block, key)] == []


def test_links_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            titles = re.findall(r"^#+ (.+)", PAGES.get(target, ""), re.M)
            anchors = ["", *(re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles)]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("name", recipes())
def test_the_schema_accepts_every_recipe(name):
    EDITOR.validate(YAML(typ="safe").load(recipes()[name]))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("students.direct.training.learning_rat", 1),
        ("students.direct.method", "gpro"),
        ("students.direct.method.topk", 4),
        ("students.direct.method.anchor", "k2"),
        ("mined.lessons.kind", "skill"),
        ("data.train.arithmetic.environment", {"name": "search", "options": {"corpse": "x"}}),
    ],
)
def test_the_schema_marks_a_mistake(key, value):
    assert not EDITOR.is_valid(overridden(smoke_params(), {key: value}))


@pytest.mark.parametrize("example", examples("yaml"), ids=lambda text: text[:30])
def test_params_in_examples_are_valid(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best_of.py").write_text(next(c for c in examples("python") if "BestOf" in c))
    given = YAML(typ="safe").load(example)
    if "method" in given:
        given = {"students": {"arm": {"start": "tiny", "training": {"steps": 1}, **given}}}
    params = smoke_params() | given
    params["data"] = smoke_params()["data"] | params["data"]
    assert parse(Recipe, params)
    EDITOR.validate(params)


def test_commands_in_examples_exist():
    commands, text = get_command(app).commands, "".join(examples("sh"))
    targets = {*re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.M), *recipes()}
    assert {*re.findall(r"^make (\w+)", text, re.M)} <= targets
    assert {*re.findall(r"(?:RECIPE=|--recipe )(\w+)", text)} <= {*recipes()}
    assert all((CHECKOUT / script).exists() for script in re.findall(r"^python (\S+)", text, re.M))
    for name, rest in re.findall(r"\breflectory (\w+)([^#&\n]*)", text):
        commands[name].make_context(name, shlex.split(re.sub(r"[][]", "", rest)))


def test_the_example_environment_plays(tmp_path):
    (file := tmp_path / "guess.py").write_text(next(c for c in examples("python") if "Guess" in c))
    session = Session(Problem("", environment=Environment(name=f"{file}:Guess").stored, seed=17))
    invalid, low, right = map(session.step, ["seven", "3", "7"])
    assert (invalid.invalid, low.observation, right.done, right.reward) == (
        True,
        "Higher.",
        True,
        1,
    )
