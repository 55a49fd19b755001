"""Code that users write in their workspace, and name in params as `FILE.py:NAME`."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from reflectory.errors import suggest

Base = TypeVar("Base")


def load_class(target: str, base: type[Base]) -> type[Base]:
    file, _, name = target.rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise ValueError(f"there is no file '{file}' (looking from {Path.cwd()})")
    try:
        module = load_module(path)
    except Exception as error:
        raise ValueError(f"{file} could not be loaded: {type(error).__name__}: {error}") from error
    classes: dict[str, type[Base]] = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
    }
    if name not in classes:
        raise ValueError(f"{file} has no {base.__name__} named '{name}'. {suggest(name, classes)}")
    if missing := sorted(getattr(classes[name], "__abstractmethods__", ())):
        raise ValueError(f"{target} must define `{missing[0]}`")
    return classes[name]


def load_module(file: Path) -> ModuleType:
    path = file.expanduser().resolve()
    return _run(path, path.read_bytes())


@cache
def _run(path: Path, source: bytes) -> ModuleType:
    """From its source, since stale bytecode could outlive a quick edit."""
    module = ModuleType(f"users_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))  # for the modules beside it
    exec(compile(source, path, "exec"), vars(module))
    return module
