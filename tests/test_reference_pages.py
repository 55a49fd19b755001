"""The hand-written reference pages name what the code has, and nothing that it lacks."""

import ast
import dataclasses
import re

import pytest
from blocks import CHECKOUT
from reference import Reference, as_yaml, within
from typer.main import get_command

from reflectory.methods.arms import Student
from reflectory.methods.base import all_methods
from reflectory.settings import Settings
from reflectory.tasks.graders.kinds import KINDS
from reflectory.tasks.graders.weighted import WeightedGrader
from reflectory.workspace.cli.main import app
from reflectory.workspace.config.recipe import Recipe

SOURCE = {
    path: path.read_text()
    for folder in ("src", "stages")
    for path in (CHECKOUT / folder).rglob("*.py")
}


def sections(page):
    """The text under each heading."""
    _, *parts = re.split(
        r"^#+ (.+)\n", (CHECKOUT / "docs/reference" / page).read_text(), flags=re.M
    )
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text):
    """The cells of each table row that has code in it."""
    lines = re.findall(r"^\|(.*`.*)\|$", text, re.M)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def first_column(text):
    return {name for row in rows(text) for name in re.findall("`(.+?)`", row[0])}


def test_every_command_and_option_is_described():
    described = {
        title.strip("`").split()[1]: first_column(text)
        for title, text in sections("commands.md").items()
        if title.startswith("`reflectory ")
    }
    assert described == {
        name: {p.opts[0] if p.opts[0][0] == "-" else p.name.upper() for p in command.params}
        for name, command in get_command(app).commands.items()
        if not command.hidden
    }


_, *DEFINITIONS = sections("metrics.md").values()
METRICS = first_column("".join(DEFINITIONS))


def logged_names(node, counts_data):
    """The prefix and the expression of each name that this piece of syntax logs."""
    match node:
        case ast.Call(ast.Attribute(attr="log" | "_add") | ast.Name("Finding"), [name, *_]):
            return [("", name)]
        case ast.Call(ast.Name("Signal"), [name, *_]):
            return [("loss/", name)]
        case ast.Subscript(ast.Attribute(attr="metrics") | ast.Name("metrics"), name):
            return [("", name)]
        case ast.AugAssign(ast.Attribute(attr="metrics"), _, ast.Dict(names)):
            return [("", name) for name in names]
        case ast.Subscript(ast.Name("counts"), name) if counts_data:
            return [("", name)]
        case ast.Call(ast.Name("Counter"), _, keywords) if counts_data:
            return [("", ast.Constant(keyword.arg)) for keyword in keywords]
    return []


def patterns_of_logged_names():
    for path, text in SOURCE.items():
        counts_data = path.parent.name in ("mining", "data")
        for node in ast.walk(ast.parse(text)):
            for prefix, name in logged_names(node, counts_data):
                match name:
                    case ast.Constant(str(whole)):
                        yield re.escape(re.sub("^dropped/.*", "dropped/REASON", prefix + whole))
                    case ast.JoinedStr([ast.Constant(str(start)), *_]):
                        yield re.escape(prefix + start) + ".+"


def test_every_logged_metric_is_defined():
    logged = set(patterns_of_logged_names())
    assert {"reward", "loss/policy", "cost/.+", "kl/teacher", "unsolved"} <= logged
    missing = [p for p in sorted(logged) if not any(re.fullmatch(p, name) for name in METRICS)]
    assert not missing, f"define {missing} in docs/reference/metrics.md"


def test_every_defined_metric_is_in_the_source():
    words = set(re.findall(r"\w+", "".join(SOURCE.values())))
    built_from_parts = {"pass_at_K", "problems_with_no_right_reply", "problems_with_no_wrong_reply"}
    parts = {part for name in METRICS - built_from_parts for part in name.split("/")}
    assert {part for part in parts if not part.isupper()} - words == set()


def block_with(key, method):
    """The block of settings that has the last part of a dotted key, and that part."""
    *path, last = (part for part in key.split(".") if part != "NAME")
    blocks = [Student, Recipe]
    for part in path:
        kinds = within(
            next(b for b in blocks if part in b.model_fields).model_fields[part].annotation
        )
        blocks = [k for k in kinds if isinstance(k, type) and issubclass(k, Settings)]
        blocks = [all_methods()[method]] if part == "method" else blocks
        blocks = [*KINDS, WeightedGrader] if part == "grader" else blocks
    return next(block for block in blocks if last in block.model_fields), last


FROM_TRL = sections("from-trl.md")
TRL_TABLES = [title for title in FROM_TRL if "Config`" in title]


def test_our_keys_and_defaults_in_the_trl_and_verl_tables_are_right():
    assert len(TRL_TABLES) == 8
    for title in TRL_TABLES:
        method = re.findall(r"`(\w+)`", title)[-1]
        for _, _, key, default, _ in rows(FROM_TRL[title]):
            assert Reference.default(*block_with(key.strip("`"), method)) == default, key
    assert all(block_with(row[2].strip("`"), "grpo") for row in rows(FROM_TRL["verl"]))
    assert {row[-1].strip("`") for row in rows(FROM_TRL["Curves"])} <= METRICS


@pytest.mark.filterwarnings("ignore:.*trl.experimental")
@pytest.mark.parametrize("title", TRL_TABLES)
def test_trls_keys_and_defaults_are_right(title):
    import trl
    from trl.experimental import gkd, sdft

    name = title.split("`")[1]
    config = getattr({"GKDConfig": gkd, "SDFTConfig": sdft}.get(name, trl), name)
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    for key, default, *_ in rows(FROM_TRL[title]):
        value = defaults[key.strip("`")]
        assert default == ("none" if value is None else f"`{as_yaml(value)}`"), key
