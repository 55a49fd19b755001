"""What a user's function reads besides its arguments, as far as its bytecode shows that."""

import dis
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from reflectory.runs.module_files import files_used_by, tables_named
from reflectory.runs.written_files import only_reads


def enclosed_by(function: FunctionType) -> list[Any]:
    enclosed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            enclosed.append(cell.cell_contents)
    return enclosed


def variables_read_by(function: FunctionType) -> dict[str, Any]:
    """Its globals, and the members of the user's own modules among them."""
    code, variables = function.__code__, function.__globals__
    read = {n: variables[n] for n in _names(code, "LOAD_GLOBAL", "LOAD_NAME") if n in variables}
    names = _names(code, "LOAD_ATTR", "LOAD_METHOD")
    values = *read.values(), *enclosed_by(function)
    modules = [value for value in values if isinstance(value, ModuleType)]
    for used in modules:  # the list grows as `package.module.helper` is followed
        members = {} if is_installed(used.__name__) else vars(used)
        for name in filter(members.__contains__, names):
            read[f"{used.__name__}.{name}"] = member = members[name]
            modules += [member] if isinstance(member, ModuleType) and member not in modules else []
    return read


def files_read_by(functions: Sequence[FunctionType]) -> list[Path]:
    """The user's modules that their bodies import, and the tables and texts that they name.

    If any of them may write, no table counts, since a log would make each call differ.
    """
    loads = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"
    names = {name for function in functions for name in _names(function.__code__, *loads)}
    constants = [value for function in functions for value in _constants(function.__code__)]
    tables = map(_tables_of, functions) if only_reads(names, constants) else ()
    return [*{*chain(*tables, *map(_imported_by, functions))}]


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


def _tables_of(function: FunctionType) -> list[Path]:
    """In the working folder, or beside its own file."""
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    variables = *variables_read_by(function).values(), *enclosed_by(function)
    given = *_constants(function.__code__), *defaults, *variables
    folders = Path(), Path(function.__globals__.get("__file__") or "").parent
    return tables_named((str(value) for value in given if isinstance(value, str | Path)), folders)


def _imported_by(function: FunctionType) -> Iterator[Path]:
    for name in _names(function.__code__, "IMPORT_NAME"):
        top = name.partition(".")[0]
        with suppress(ImportError, ValueError):  # the function says so once it is called
            if is_installed(top) or not (spec := find_spec(top)):
                continue
            for place in spec.submodule_search_locations or filter(None, [spec.origin]):
                if not _is_in_packages(place):
                    for module in {Path(place), *Path(place).rglob("*.py")}:
                        yield from files_used_by(module) if module.suffix == ".py" else ()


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
