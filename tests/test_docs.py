"""What is generated is current, links lead somewhere, the site builds, and the examples work.

Python blocks are executed, and YAML blocks are validated as params. Shell commands are parsed here,
and run in `workspace/test_docs_commands.py`. A `text` block is output or a formula.
"""

import re
import subprocess
import sys
from pathlib import Path

import manual
import pytest
import tiny
from blocks import all_blocks, meaning
from jsonschema import Draft7Validator
from manual import CHECKOUT, PAGES
from reference import Reference
from ruamel.yaml import YAML
from schema import as_text, params_schema
from site_hooks import anchor_of
from typer.main import get_command
from workspaces import smoke_params

from reflectory.engine.loading.pretrained import save_model
from reflectory.methods.base import all_methods
from reflectory.methods.guide import GROUPS, RESTS_ON
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.problems import Problem
from reflectory.workspace.cli.main import app
from reflectory.workspace.config.params import parse
from reflectory.workspace.config.recipe import Recipe
from reflectory.workspace.scaffold import SCHEMA, recipes
from reflectory.workspace.scheduling.sweeps import overridden

EDITOR = Draft7Validator(params_schema())


def examples(language, page=None):
    found = manual.blocks(language, page)
    return [block for block in found if not block.marked("from") and not block.marked("run by")]


def test_the_generated_files_are_current():
    stale = [page.name for page, text in Reference().renewed().items() if text != page.read_text()]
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


def test_every_method_is_in_a_group_and_has_a_source():
    grouped = {name for group in GROUPS for name in group.methods}
    assert grouped == RESTS_ON.keys() == all_methods().keys()
    assert all(f"`{group.methods[0]}`" in group.advice for group in GROUPS)


def test_links_lead_somewhere_on_a_git_host():
    prose = {CHECKOUT / page: manual.FENCE.sub("", text) for page, text in PAGES.items()}
    broken = []
    for page, text in prose.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            titles = re.findall(r"^#+ (.+)", prose.get(target, ""), re.M)
            if not target.exists() or anchor not in ["", *map(anchor_of, titles)]:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    listed = PAGES["README.md"] + PAGES["docs/reference/methods.md"].replace(
        "(", "(docs/reference/"
    )
    pages = [page for page in PAGES if page not in ("README.md", "docs/index.md")]
    assert [page for page in pages if f"({page}" not in listed] == []


def test_the_site_builds_with_no_broken_link_and_loads_nothing_from_another_host(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "take_step" in (tmp_path / "repository/src/reflectory/training/step.py.html").read_text()
    loading = re.compile(
        r"""(?:<\w+ [^<>]*\bsrc=|<link [^<>]*href=|url\(|@import )["']?(?:https?:)?//"""
    )
    files = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    assert [file.name for file in files if loading.search(file.read_text())] == []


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


def is_tested(block):
    if runner := block.marked("run by"):
        return (CHECKOUT / runner).is_file() and block.page in (CHECKOUT / runner).read_text()
    if block.marked("from"):
        return True
    if block.marked("file"):
        return block.language in ("python", "yaml", "csv", "jsonl")
    return not block.mark and block.language in ("python", "yaml", "sh", "text")


def test_no_block_goes_untested():
    assert [str(block) for block in manual.blocks() if not is_tested(block)] == []


@pytest.mark.parametrize(
    "text",
    [
        "```\nls\n```",
        "1. Run:\n\n   ```bash\n   ls\n   ```",
        "~~~toml\na = 1\n~~~",
        "<!-- example: skip -->\n```python\n1 / 0\n```",
        "<!-- example: run by tests/tiny.py -->\n```python\n1 / 0\n```",
    ],
)
def test_an_untested_block_is_noticed(text):
    [block] = manual.blocks_in("docs/new.md", text)
    assert not is_tested(block)


def test_quotations_are_in_their_source():
    for block in manual.blocks():
        if source := block.marked("from"):
            lines = map(str.strip, (CHECKOUT / source).read_text().splitlines())
            for quoted in map(str.strip, block.text.splitlines()):
                assert quoted in ("", "...") or quoted in lines, block  # `in` consumes: in order


def write_files_of(page):
    for name, text in manual.files_of(page).items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (len(examples("python", page)) > 3))
        for page in PAGES
        if examples("python", page)
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order and share their variables, as the cells of a notebook do."""
    monkeypatch.chdir(tmp_path)
    write_files_of(page)
    save_model(tiny.model(), stand_in := tmp_path / "stand-in")
    variables = {"__name__": "__main__"}
    for block in examples("python", page):
        code = re.sub(r'"(HuggingFaceTB|Qwen)/[\w.-]+"', repr(str(stand_in)), block.text)
        code = re.sub(r'(\bsteps(?:=|": ))\d+', r"\g<1>2", code)
        code = re.sub(r'(\bmax_new_tokens(?:=|": ))\d+', r"\g<1>8", code)
        exec(compile("\n" * block.line + code, CHECKOUT / page, "exec"), variables)


@pytest.mark.parametrize("block", examples("yaml"), ids=str)
def test_params_in_examples_are_valid(block, tmp_path, monkeypatch):
    """An example is laid over the smoke recipe. It has top-level keys, or those of one arm."""
    monkeypatch.chdir(tmp_path)
    write_files_of(block.page)
    given = YAML(typ="safe").load(block.text)
    if not given.keys() & Recipe.model_fields.keys():
        phase = {} if "phases" in given else {"method": "grpo", "training": {"steps": 1}}
        given = {"students": {"arm": {"start": "tiny", **phase, **given}}}
    params = smoke_params() | given
    params["data"] = smoke_params()["data"] | params["data"]
    assert parse(Recipe, params)
    EDITOR.validate(params)


def parse_command(program, *arguments):
    """Raise an error unless the real program knows the command and each of its options."""
    from dvc.cli import parse_args
    from torch.distributed.run import get_args_parser

    options = [word.split("=")[0] for word in arguments if word.startswith("--")]
    match Path(program).name:
        case "reflectory":
            command = get_command(app).commands[arguments[0]]
            given = command.make_context(arguments[0], list(arguments[1:])).params
            assert given.get("recipe") in (None, *recipes())
        case "dvc":
            parsed = parse_args(list(arguments))
            stages = YAML(typ="safe").load(CHECKOUT / "dvc.yaml")["stages"]
            if arguments[0] == "repro":
                assert {target.split("@")[0] for target in parsed.targets} <= {*stages, "dvc.yaml"}
        case "make":
            makefile = (CHECKOUT / "Makefile").read_text()
            targets = re.findall(r"^([\w-]+):", makefile, re.M)
            targets += [name for name in recipes() if "\nclaims:" in recipes()[name].read_text()]
            targets += re.search(r"^TRIALS := (.*)", makefile, re.M)[1].split()
            assert {*arguments} <= {*targets, *(f"RECIPE={name}" for name in recipes())}
        case "python":
            script = (CHECKOUT / re.sub("^train", "examples/train", arguments[0])).read_text()
            assert [option for option in options if f'"{option}"' not in script] == []
        case "torchrun":
            get_args_parser().parse_args(arguments)
        case "srun":
            parse_command(*arguments[[word[0] != "-" for word in arguments].index(True) :])
        case "bash":
            for command in manual.commands_in(arguments[1]):
                parse_command(*command)
        case other:
            assert other in (
                "cd",
                "cp",
                "echo",
                "export",
                "git",
                "mkdocs",
                "pip",
                "sbatch",
                "source",
            )


@pytest.mark.parametrize("block", examples("sh"), ids=str)
def test_commands_in_examples_exist(block):
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for line in block.command_lines:
        for command in manual.commands_in(line):
            parse_command(*command)


@pytest.mark.parametrize(
    "line",
    [
        "reflectory clean --dry",
        "cd mine && reflectory init a --recipe smok",
        "A=1 dvc repro distil@ARM-0",
        "dvc repro --singel-item",
        "make tset",
        "python benchmarks/against_trl.py --jsno",
        "refletcory check",
    ],
)
def test_a_mistaken_command_is_noticed(line):
    with pytest.raises(Exception, match=r"."):
        parse_command(*manual.commands_in(line)[-1])


def test_the_example_environment_plays(tmp_path):
    (file := tmp_path / "guess.py").write_text(manual.files_of("docs/how-to/agents.md")["guess.py"])
    session = Session(Problem("", environment=Environment(name=f"{file}:Guess").stored, seed=17))
    invalid, low, right = map(session.step, ["seven", "3", "7"])
    assert (invalid.invalid, low.observation, right.done, right.reward) == (
        True,
        "Higher.",
        True,
        1,
    )
