"""The user's own files that valid params name. It reads plain maps, so `inputs` needs no torch."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectory.tasks.reading.paths import matching_files

Entry = dict[str, Any]

_OF_DATA = ("file", "folder", "corpus", "games")
_OF_METHODS = ("method", "host", "fades_out", "name")
_OF_CODE = (*_OF_METHODS, "grader", "function", "environment", "make")


def user_files(params: dict[str, Any]) -> dict[str, list[str]]:
    """The files and folders that each block of params names."""
    data = params["data"]
    train, test = ([*data.get(split, {}).values()] for split in ("train", "test"))
    files = {
        "data": [*_data(train + test), *_judges(train + test)],
        "graders/train": _judges(train),
        "graders/traced": [*_judges(train), *_graders(params["traces"].values())],
        "graders/test": _judges(test + (train if data.get("held_out_problems") else [])),
    }
    for name, model in params["models"].items():
        files[f"models/{name}"] = [model["folder"]] if model.get("folder") else []
    for name, traces in params["traces"].items():
        files[f"traces/{name}"] = [*_data([traces]), *_graders([traces])]
    return files | {"methods": method_code(params)}


def method_code(params: Any) -> list[str]:
    """The files of the user's own methods, which may be named at any depth of an arm."""
    places = named_paths([params.get("teachers"), params.get("students")])
    found = (block[key] for block, key in places if key in _OF_METHODS)
    return code_files(name for name in found if Path(name.rpartition(":")[0]).is_file())


def named_paths(value: Any) -> Iterator[tuple[Entry, str]]:
    """Each place in params, as a map and its key, that holds a path or `FILE.py:NAME`."""
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, str) and item:
                names_code = key in _OF_CODE and ".py:" in item
                yield from [(value, key)] if names_code or key in _OF_DATA else []
            else:
                yield from named_paths(item)
    for item in value if isinstance(value, list) else ():
        yield from named_paths(item)


def _grader_function(entry: Entry) -> str | None:
    """As in `graders.py:check`."""
    grader = entry.get("grader")
    function = grader.get("function") if isinstance(grader, dict) else grader
    return function if function and ":" in function else None


def _data(entries: Iterable[Entry]) -> list[str]:
    return [
        path for entry in entries if entry.get("file") for path in matching_files(entry["file"])
    ]


def _judges(entries: list[Entry]) -> list[str]:
    """All that grading these sources' problems and playing in their environments reads."""
    worlds = [e["environment"] for e in entries if e.get("environment")]
    named = [w.get("options", {}) | w if isinstance(w, dict) else {"name": w} for w in worlds]
    targets = [str(world.get(key)) for world in named for key in ("name", "make")]
    patterns = [world[key] for world in named for key in ("corpus", "games") if world.get(key)]
    read = [path for pattern in patterns for path in matching_files(str(pattern))]
    read += [str(Path(game).with_suffix(".json")) for game in read if game.endswith(".z8")]
    return [
        *_graders(entries),
        *code_files(target for target in targets if ".py:" in target),
        *read,
    ]


def _graders(entries: Iterable[Entry]) -> list[str]:
    return code_files(filter(None, map(_grader_function, entries)))


def code_files(functions: Iterable[str]) -> list[str]:
    """Each one's file, and the modules beside it that it can reach through imports."""
    found: set[Path] = set()
    for function in functions:
        pending = [first := Path(function.rpartition(":")[0])]
        while pending:
            if (path := pending.pop()) not in found:
                found.add(path)
                pending += _imported(path, first.parent)
    return sorted(path.as_posix() for path in found)


def _imported(path: Path, root: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # loading the grader says what is wrong with it
        for node in ast.walk(ast.parse(path.expanduser().read_bytes())):
            names, folder = [], root
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
                folder = [root, *path.parents][min(node.level, len(path.parents))]
            for parts in (name.strip(".").split(".") for name in names):
                for stem in (folder.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    files = stem / "__init__.py", stem.with_suffix(".py")
                    yield from (file for file in files if file.expanduser().is_file())
