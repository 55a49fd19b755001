"""Hashes that tell whether two calls were given the same things, even in different processes.

A notebook's function has no file to hash, and pickle names a function without its code.
"""

import copyreg
import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from reflectory.engine.loading.lora import adapter_base
from reflectory.runs.function_inputs import (
    enclosed_by,
    files_read_by,
    is_installed,
    is_users,
    variables_read_by,
)
from reflectory.tasks.problems import Problem

DEEPEST = 60
_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray)
_OF_MODELS_AND_DATA = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".parquet")
# A model's folder often gets a user's results and notes too, under other names than these.
_OF_MODELS = re.compile(
    r"config|token|vocab|merges|template|tekken|\.(index|safetensors|bin|model)"
)
_MADE_BY_PYTHON = ("__pydantic", "_abc", "__signature", "__firstlineno", "__slotnames", "__doc__")

# The hash that a value had after a run -> the one that it had before.
_BEFORE_USE: dict[str, str] = {}


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def folder_hash(folder: Path) -> str:
    """Of a model or of mined data. Logs and subfolders beside them do not count."""
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        return folder.name  # the Hub's commit
    files = [p for p in sorted(folder.iterdir()) if p.suffix in _OF_MODELS_AND_DATA and p.is_file()]
    if (base := adapter_base(folder)) or (folder / "config.json").is_file():
        files = [path for path in files if _OF_MODELS.search(path.name)]
    of_base = folder_hash(base) if base and base.is_dir() else None
    return value_hash([of_base, *((path.name, file_hash(path)) for path in files)])


def problems_hash(problems: Iterable[Problem]) -> str:
    total = hashlib.sha256()
    for problem in problems:
        total.update(ascii(problem).encode())
    return total.hexdigest()[:32]


def value_hash(value: object) -> str:
    """A user's function or class counts with its code, and the variables and tables that it reads.

    An installed library's counts by its name.
    """
    found = _hash_with_files(value)
    return _BEFORE_USE.get(found, found)


@contextmanager
def hash_kept(value: object) -> Iterator[str]:
    """The value's hash, which it keeps if it changes within the block, as a call counter does."""
    before = value_hash(value)
    try:
        yield before
    finally:
        _BEFORE_USE[_hash_with_files(value)] = before


def _hash_with_files(value: object) -> str:
    seen: dict[int, tuple[object, str]] = {}
    found = _hash(value, seen, 0)
    functions = [one for one, _ in seen.values() if isinstance(one, FunctionType) and is_users(one)]
    files = sorted(map(file_hash, files_read_by(functions)))
    return _hash([found, *files], {}, 0) if files else found


def _hash(value: object, seen: dict[int, tuple[object, str]], depth: int) -> str:
    if type(value) in _PLAIN:
        content = value if isinstance(value, bytes) else ascii(value).encode()
        return hashlib.sha256(content).hexdigest()[:32]
    if id(value) not in seen:
        seen[id(value)] = value, "cycle"  # holding the value keeps its id from being used again
        parts = [_hash(part, seen, depth + 1) for part in _parts(value)] if depth < DEEPEST else []
        parts = sorted(parts) if isinstance(value, set | frozenset) else parts
        seen[id(value)] = value, _hash(f"{type(value).__name__}{parts}", seen, depth)
    return seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple) or isinstance(value, set | frozenset):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    match value:
        case FunctionType():
            return _parts_of_function(value)
        case CodeType():  # without its file's name and line numbers, which vary in a notebook
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case type() if is_installed(value.__module__):
            return [value.__module__, value.__qualname__]
        case type():
            own = {k: v for k, v in vars(value).items() if not k.startswith(_MADE_BY_PYTHON)}
            return [value.__qualname__, value.__bases__, own]
        case ModuleType():
            return [value.__name__]
        case property():
            return [value.fget]
        case torch.Tensor():
            flat = value.detach().cpu().flatten().contiguous()
            return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()]
    return [type(value), *_state(value)]


def _parts_of_function(function: FunctionType) -> list[Any]:
    parts = [function.__defaults__, function.__kwdefaults__, enclosed_by(function)]
    if not is_users(function):
        return [function.__globals__["__name__"], function.__qualname__, *parts]
    return [function.__code__, variables_read_by(function), *parts]


def _state(value: Any) -> list[Any]:
    """What pickle would store of an object. A lock or an open file has nothing to store."""
    with suppress(Exception):  # any class can refuse to be pickled, with any error
        if hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    return [getattr(value, "__dict__", None)]
