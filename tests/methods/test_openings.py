"""Each method's file opens with its formula, and the names in that opening exist."""

import ast
import re
import sys
from functools import reduce
from pathlib import Path

import pytest

from reflectory.methods.base import all_methods
from reflectory.training.losses import advantages, distillation, policy_gradient, signals

METHODS = all_methods()
DOCS = Path(__file__).parents[2] / "docs/reference/methods"


def names_around(method):
    """The method's keys, its file's names, and those of the files that it imports from."""
    module = sys.modules[method.__module__]
    tree = ast.parse(Path(module.__file__).read_text(encoding="utf-8"))
    imported = [sys.modules[n.module] for n in tree.body if isinstance(n, ast.ImportFrom)]
    ours = [other for other in imported if other.__name__.startswith("reflectory.")]
    modules = [advantages, distillation, policy_gradient, signals, *ours, module]
    return {name: value for m in modules for name, value in vars(m).items()} | method.model_fields


@pytest.mark.parametrize("name", METHODS)
def test_the_file_opens_with_the_paper_and_a_formula_that_names_its_functions(name):
    method = METHODS[name]
    title, *paragraphs = sys.modules[method.__module__].__doc__.split("\n\n")
    assert all(paper in title for paper in method.paper.split(", "))

    def find(dotted):
        first, *others = dotted.split(".")
        return reduce(getattr, others, names[first])

    names, text = names_around(method), "\n".join(paragraphs)
    for mentioned in re.findall(r"`(.+?)`", text):
        assert find(mentioned) is not None
    formula = re.findall(r"^ {4}\S.*", text, re.MULTILINE)  # a deeper line continues one of these
    assert len(formula) >= 2 and not paragraphs[-1].startswith(" ")  # the symbols come last
    for line in formula:
        function = re.search(r"`([\w.]+)`$", line)
        assert function, line
        assert callable(found := find(function[1])) or isinstance(found, property), line


@pytest.mark.parametrize("name", METHODS)
def test_the_manual_names_the_source_file(name):
    path = f"src/{METHODS[name].__module__.replace('.', '/')}.py"
    page = DOCS / f"{Path(path).parent.name}.md"
    assert f"`{path}`" in page.read_text(encoding="utf-8")
