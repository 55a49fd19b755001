"""Graders and environments that a call names as `FILE.py:NAME`.

They run in worker processes, which outlast the call. In a notebook, the file may be edited before
the next one.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from reflectory.runs.function_inputs import tables_named
from reflectory.runs.hashing import file_hash, value_hash
from reflectory.runs.written_files import unwritten_texts
from reflectory.tasks.environments import hosting
from reflectory.tasks.worker import stop_workers

# Each `FILE.py:NAME` -> the hash of the file that a worker may have loaded.
_LOADED: dict[str, str] = {}


def hashes_of_files(settings: Iterable[object]) -> dict[str, str]:
    """By `FILE.py:NAME`, for each that these settings name, whether as maps or as JSON."""
    texts = (json.dumps(one, default=str, ensure_ascii=False, skipkeys=True) for one in settings)
    targets = {found for text in texts for found in re.findall(r'"([^"]+\.py:\w+)', text)}
    files = {target: Path(target.rpartition(":")[0]).expanduser() for target in sorted(targets)}
    return {
        target: value_hash(sorted(map(file_hash, _with_tables(_with_helpers(file)))))
        for target, file in files.items()
        if file.is_file()
    }


def _with_tables(files: set[Path]) -> set[Path]:
    """With the tables and texts that they name, and do not write."""
    constants = unwritten_texts([node for file in files for node in _nodes(file)])
    texts = (constant for constant in constants if isinstance(constant, str))
    return {*files, *tables_named(texts, (Path(), *(file.parent for file in files)))}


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


def reload_if_edited(settings: Iterable[object]) -> None:
    for target, found in hashes_of_files(settings).items():
        if _LOADED.get(target) != found:
            stop_workers(target, f"{hosting.__name__}:serve")
            _LOADED[target] = found
