"""What a user's function reads besides its arguments, as far as its bytecode shows that."""

import dis
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from reflectory.runs.written_files import DATA_SUFFIXES, only_reads


def enclosed_by(function: FunctionType) -> list[Any]:
    enclosed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            enclosed.append(cell.cell_contents)
    return enclosed


def variables_read_by(function: FunctionType) -> dict[str, Any]:
    """Its globals, and the members of the user's own modules, also of those that it imports."""
    code, variables = function.__code__, function.__globals__
    read = {n: variables[n] for n in _names(code, "LOAD_GLOBAL", "LOAD_NAME") if n in variables}
    names = _names(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    values = *read.values(), *enclosed_by(function), *_imported_by(function)
    modules = [value for value in values if isinstance(value, ModuleType)]
    for used in modules:  # the list grows as `package.module.helper` is followed
        members = {} if is_installed(used.__name__) else vars(used)
        for name in filter(members.__contains__, names):
            read[f"{used.__name__}.{name}"] = member = members[name]
            modules += [member] if isinstance(member, ModuleType) and member not in modules else []
    return read


def files_read_by(function: FunctionType) -> list[Path]:
    """The tables and texts that it names, in the working folder or beside its own file.

    One that may write has none, since its log would make each call differ from the last.
    """
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    given = *_constants(function.__code__), *defaults, *_values_read_by(function)
    names = (str(value) for value in given if isinstance(value, str | Path))
    folders = Path(), Path(function.__globals__.get("__file__") or "").parent
    found = tables_named(names, folders)
    return found if found and _only_reads(function) else []


def tables_named(texts: Iterator[str], folders: tuple[Path, ...]) -> list[Path]:
    names = sorted({os.path.expanduser(t) for t in texts if t.endswith(DATA_SUFFIXES)})  # noqa: PTH111
    places = (folder / name for name in names for folder in folders)
    return [*dict.fromkeys(place.resolve() for place in places if os.path.isfile(place))]  # noqa: PTH113


def is_users(function: FunctionType) -> bool:
    return not is_installed(function.__globals__.get("__name__", "__main__"))


def is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "reflectory" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return package != "__main__" and _is_in_packages(file)


def _is_in_packages(file: str | None) -> bool:
    return bool({"site-packages", "dist-packages"} & {*Path(file or "").parts})


def _only_reads(function: FunctionType) -> bool:
    """With its helpers, to which it may hand a file's name."""
    functions = [function]
    for known in functions:  # the list grows as helpers are followed
        helpers = (value for value in _values_read_by(known) if isinstance(value, FunctionType))
        functions += [one for one in helpers if one not in functions and is_users(one)]
    loads = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"
    names = {name for one in functions for name in _names(one.__code__, *loads)}
    return only_reads(names, [value for one in functions for value in _constants(one.__code__)])


def _values_read_by(function: FunctionType) -> list[Any]:
    return [*variables_read_by(function).values(), *enclosed_by(function)]


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """The user's own modules that its body imports. A library is not imported for this."""
    for name in _names(function.__code__, "IMPORT_NAME"):
        with suppress(Exception):  # the function says what is wrong once it is called
            top = name.partition(".")[0]
            spec = None if is_installed(top) else find_spec(top)
            places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            if places and not any(map(_is_in_packages, places)):
                yield from map(import_module, dict.fromkeys([top, name]))


def _names(code: CodeType, *operations: str) -> list[str]:
    found = (
        one.argval
        for own in _within(code)
        for one in dis.get_instructions(own)
        if one.opname in operations
    )
    return [*dict.fromkeys(found)]


def _constants(code: CodeType) -> list[Any]:
    return [constant for own in _within(code) for constant in own.co_consts]


def _within(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        yield from _within(constant) if isinstance(constant, CodeType) else ()
