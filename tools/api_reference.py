"""Write docs/reference/api.md from the signatures and docstrings of `reflectory.api`."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from enum import Enum
from itertools import takewhile
from pathlib import Path
from typing import Any

from reflectory import api
from reflectory.runs import arguments, grading, models, problems
from reflectory.settings import Settings

CHECKOUT = Path(__file__).parents[1]
PAGE = CHECKOUT / "docs/reference/api.md"

Function = ast.FunctionDef | ast.AsyncFunctionDef

FUNCTIONS = (
    "train",
    "evaluate",
    "compare",
    "measure_drift",
    "trace",
    "mine",
    "load_problems",
    "image",
)
DATA = (
    "TrainedModel",
    "EvaluationResult",
    "Comparison",
    "DriftResult",
    "Problem",
    "Attempt",
    "ModelCall",
    "Grade",
)
SETTINGS = (
    "Training",
    "Evaluation",
    "Adapter",
    "Validation",
    "Compute",
    "Checkpointing",
    "Logging",
)
ARGUMENT_TYPES = {
    "ModelLike": models,
    "Problems": problems,
    "RewardLike": grading,
    "MethodLike": arguments,
    "Teachers": models,
    "BackendLike": models,
}
INTRODUCTION = """\
# Python API

<!-- tools/api_reference.py writes this page from the docstrings. Run `make docs` to renew it. -->

Every name on this page can be imported from `reflectory.api`. The seven functions, `Problem` and
`ReflectoryError` can also be imported from `reflectory` itself. All other modules are internal, and
may change in any release. [Train from Python](../tutorials/python.md) shows the functions in use,
and [the guide to your own method](../how-to/own-method.md) shows the parts."""


def page() -> str:
    public = {name: getattr(api, name) for name in api.__all__}
    methods = [name for name, value in public.items() if _is_built_in_method(value)]
    parts = sorted(public.keys() - {*FUNCTIONS, *DATA, *SETTINGS, *methods})
    blocks = [INTRODUCTION, "## Functions", *map(_described, FUNCTIONS)]
    blocks += ["## What the arguments may be", _table(["Type", "Meaning"], _argument_types())]
    blocks += ["## Problems and results", *map(_described, DATA)]
    blocks += ["## Settings", "A dict with the same keys can stand in for each of these."]
    blocks += map(_described, SETTINGS)
    blocks += [
        "## Built-in methods",
        "Each class takes the method's keys as keyword arguments, as in `Grpo(rollouts=4)`, and "
        "can be subclassed. [Methods](methods.md) describes the keys.",
        _table(["Class", "Name", "Base class", "Summary"], map(_method_row, methods)),
    ]
    return "\n\n".join([*blocks, "## Parts of a method", *map(_described, parts)]) + "\n"


def _is_built_in_method(value: Any) -> bool:
    is_method = isinstance(value, type) and issubclass(value, api.Method)
    return is_method and value.__module__.count(".") == 3


def _method_row(name: str) -> list[str]:
    method = getattr(api, name)
    source = Path(inspect.getfile(method)).relative_to(Path(api.__file__).parent).as_posix()
    return [
        f"[`{name}`](../../src/reflectory/{source})",
        f"`{method.model_fields['name'].default}`",
        f"`{method.__base__.__name__}`",
        (inspect.getdoc(method) or "").partition("\n\n")[0],
    ]


def _argument_types() -> Iterator[list[str]]:
    for name, module in ARGUMENT_TYPES.items():
        yield [f"`{name}`", _assignments(inspect.getsource(module))[name][1]]


def _described(name: str) -> str:
    value, source = getattr(api, name), _source_of(name)
    tree = ast.parse(source)
    node = next((n for n in tree.body if getattr(n, "name", None) == name), None)
    if isinstance(node, ast.FunctionDef):
        blocks = [_code(_signature(node)), *_docstring(node)]
    elif isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        blocks = [_code(f"class {name}({bases})" if bases else f"class {name}"), *_docstring(node)]
        blocks += _members(value, node, source)
    else:
        statement, meaning = _assignments(source)[name]
        blocks = [_code(ast.unparse(statement)), meaning]
    return "\n\n".join([f"### {name}", *filter(None, blocks)])


def _source_of(name: str) -> str:
    """Of the module that `reflectory.api` imports the name from."""
    for node in ast.parse(inspect.getsource(api)).body:
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            module = getattr(getattr(api, name), "__module__", "")
            is_defined = inspect.isclass(getattr(api, name)) and module.startswith("reflectory")
            return inspect.getsource(sys.modules[module if is_defined else str(node.module)])
    raise LookupError(name)


def _members(value: type, node: ast.ClassDef, source: str) -> Iterator[str]:
    rows = []
    if issubclass(value, Settings):
        for key, field in value.model_fields.items():
            default = (
                ""
                if field.is_required()
                else f"={field.get_default(call_default_factory=True)!r:.40}"
            )
            rows.append([f"`{key}{default}`", field.description or ""])
    for key, (statement, meaning) in _assignments(source, node).items():
        if not key.startswith("_") and key not in getattr(value, "model_fields", ()):
            is_field = dataclasses.is_dataclass(value) and isinstance(statement, ast.AnnAssign)
            shown = ast.unparse(statement)
            if issubclass(value, Enum):
                shown, meaning = key, f"The host {value[key].value}."
            rows.append([f"`{shown.partition(' = field(')[0] if is_field else shown}`", meaning])
    for member in node.body:
        if isinstance(member, Function) and re.match(r"[a-z]|__(init|call)__", member.name):
            is_property = any("property" in ast.unparse(d) for d in member.decorator_list)
            returns = ast.unparse(member.returns) if member.returns else ""
            shown = f"{member.name}: {returns}" if is_property else _signature(member, UNWRAPPED)
            meaning = ast.get_docstring(member) or ""
            if meaning or is_property or member.name.startswith("__"):  # the others are internal
                rows.append([f"`{shown}`", meaning])
    if rows:
        yield _table(["Member", "Meaning"], rows)


def _assignments(
    source: str, within: ast.ClassDef | None = None
) -> dict[str, tuple[ast.stmt, str]]:
    """Each assigned name, with its statement and its docstring or its comment."""
    body, lines = (within or ast.parse(source)).body, source.splitlines()
    found: dict[str, tuple[ast.stmt, str]] = {}
    for statement, following in zip(body, [*body[1:], None], strict=True):
        match statement:
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                above = map(str.strip, reversed(lines[: statement.lineno - 1]))
                comments = [line[2:] for line in takewhile(lambda x: x.startswith("# "), above)]
                beside = lines[(statement.end_lineno or 1) - 1].partition("  # ")[2]
                meaning = beside or " ".join(reversed(comments))
                meaning = meaning and f"{meaning[0].upper()}{meaning[1:].removesuffix('.')}."
                if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                    meaning = " ".join(str(following.value.value).split())
                found[name] = statement, meaning
    return found


UNWRAPPED = 10_000


def _signature(node: Function, width: int = 90) -> str:
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    arguments = re.sub(r"(?<=[\w\]'])=", " = ", arguments)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    name = "async " * isinstance(node, ast.AsyncFunctionDef) + node.name
    if len(line := f"{name}({arguments}){returns}") <= width:
        return line
    # Split at the commas that start a parameter, and not at those inside a type.
    listed = re.split(r", (?=\*{0,2}\w+:|[*/](?:,|$))", arguments)
    return f"{name}(\n" + "".join(f"    {one},\n" for one in listed) + f"){returns}"


def _docstring(node: ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    text, _, arguments = (ast.get_docstring(node) or "").partition("\nArgs:\n")
    yield text.strip()
    if found := re.findall(r"^(\S+): (.+(?:\n .+)*)", textwrap.dedent(arguments), re.MULTILINE):
        yield _table(["Argument", "Meaning"], ([f"`{name}`", meaning] for name, meaning in found))


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


def _table(header: list[str], rows: Any) -> str:
    def cell(text: str) -> str:
        # A bar would end the cell, and the site and GitHub disagree on escaping one inside code.
        text = re.sub(r"`([^`]*\|[^`]*)`", lambda m: f"<code>{_as_html(m[1])}</code>", text)
        return " ".join(text.split()).replace("|", "&#124;")

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def _as_html(code: str) -> str:
    return re.sub(r"[&<>*_\[\]]", lambda mark: f"&#{ord(mark[0])};", code)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
