"""The user's other files that one of their modules imports or reads."""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from reflectory.runs.written_files import DATA_SUFFIXES, unwritten_texts


def files_used_by(module: Path) -> set[Path]:
    """It and its helpers, with the tables and texts that they name and do not write."""
    files = _with_helpers(module)
    constants = unwritten_texts([node for file in files for node in _nodes(file)])
    texts = (constant for constant in constants if isinstance(constant, str))
    return {*files, *tables_named(texts, [Path(), *(file.parent for file in files)])}


def _with_helpers(file: Path) -> set[Path]:
    """It, and the modules beside it or in the working folder that it imports, at any depth."""
    roots, found, pending = {file.parent, Path()}, set[Path](), [file]
    while pending:
        if (path := pending.pop().resolve()) in found or not path.is_file():
            continue
        found.add(path)
        for parts in _imported(path):
            for root, end in product({*roots, path.parent}, range(1, len(parts) + 1)):
                module = root.joinpath(*parts[:end])
                pending += [module.with_name(f"{module.name}.py"), module / "__init__.py"]
    return found


def _imported(file: Path) -> Iterator[list[str]]:
    for node in _nodes(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            up = [".."] * max(getattr(node, "level", 0) - 1, 0)
            for alias in node.names:
                yield [*up, *filter(None, f"{package}.{alias.name}".split("."))]


def _nodes(file: Path) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):  # the worker says what is wrong with it
        yield from ast.walk(ast.parse(file.read_bytes()))


def tables_named(texts: Iterable[str], folders: Sequence[Path]) -> list[Path]:
    names = sorted({os.path.expanduser(t) for t in texts if t.endswith(DATA_SUFFIXES)})  # noqa: PTH111
    places = (folder / name for name in names for folder in folders)
    return [*dict.fromkeys(place.resolve() for place in places if os.path.isfile(place))]  # noqa: PTH113
