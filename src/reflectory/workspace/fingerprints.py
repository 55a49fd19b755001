"""Which code a stage uses."""

import ast
import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import reflectory

PACKAGE = Path(reflectory.__file__).parent


def digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def code_hashes(*files: Path) -> dict[str, str]:
    """These files, and every file of the library that they can reach through imports."""
    hashes: dict[str, str] = {}
    pending = list(files)
    while pending:
        path = pending.pop()
        inside = path.is_relative_to(PACKAGE)
        name = (path.relative_to(PACKAGE.parent) if inside else path).as_posix()
        if name not in hashes:
            source = path.read_bytes()
            hashes[name] = hashlib.sha256(source).hexdigest()[:32]
            if path.suffix == ".py":
                pending += _files_used(source, path)
    return dict(sorted(hashes.items()))


def code_path(name: str) -> Path:
    """The file that has this name among the hashes."""
    return PACKAGE.parent / name if name.startswith(f"{PACKAGE.name}/") else Path(name)


@lru_cache(maxsize=512)
def _files_used(source: bytes, path: Path) -> list[Path]:
    used = []
    for node in ast.walk(ast.parse(source, path)):
        if isinstance(node, ast.Import):
            used += [file for alias in node.names for file in _module_files(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            used += [
                f for alias in node.names for f in _module_files(f"{node.module}.{alias.name}")
            ]
        elif isinstance(node, ast.Constant) and str(node.value).endswith(".html"):
            used += [file for file in path.parent.glob("*.html") if file.name == node.value]
    return used


def _module_files(dotted: str) -> Iterator[Path]:
    """The files that importing this name runs: its packages', then its own."""
    parts = dotted.split(".")
    if parts[0] == PACKAGE.name:
        for depth in range(1, len(parts) + 1):
            stem = PACKAGE.joinpath(*parts[1:depth])
            yield from filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))
