"""Which code a stage uses, and hashes of it that ignore comments and layout."""

import ast
import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import reflectory

PACKAGE = Path(reflectory.__file__).parent

# These import the file readers, which no other training needs. So they count only where they are
# named, as planning does for the recipes that use them.
SEARCH = PACKAGE / "tasks" / "environments" / "search.py"
GYM = PACKAGE / "tasks" / "gym.py"
# A tool's docstring is shown to the model.
TOOLS = (SEARCH, SEARCH.with_name("calculator.py"))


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
            hashes[name], used = _examined(path.read_bytes(), path)
            pending += (file for file in used if file not in (SEARCH, GYM))
    return dict(sorted(hashes.items()))


def code_path(name: str) -> Path:
    """The file that has this name among the hashes."""
    return PACKAGE.parent / name if name.startswith(f"{PACKAGE.name}/") else Path(name)


def syntax_tree(source: bytes) -> ast.Module | None:
    """None if it is not Python. Whatever runs the file says what is wrong with it."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def syntax_hash(tree: ast.Module, docstrings: bool) -> str:
    """Unlike that of `ast.dump`, it leaves out the empty fields that newer Pythons add."""
    parts: list[str] = []
    pending: list[object] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant):
            parts.append(ascii(node.value))
        elif isinstance(node, ast.AST):
            fields = {k: v for k, v in ast.iter_fields(node) if v is not None and v != []}
            if not docstrings and isinstance(body := fields.get("body"), list):
                fields["body"] = [line for line in body if not _is_docstring(line)]
            parts.append(f"{type(node).__name__}({' '.join(fields)})")
            pending += fields.values()
        elif isinstance(node, list):
            parts.append(f"[{len(node)}]")
            pending += node
        else:
            parts.append(repr(node))
    return digest(parts)


def _is_docstring(line: ast.stmt) -> bool:
    match line:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


@lru_cache(maxsize=512)
def _examined(source: bytes, path: Path) -> tuple[str, list[Path]]:
    """The file's hash, and the library's files that it uses."""
    if path.suffix != ".py" or not (tree := syntax_tree(source)):
        return hashlib.sha256(source).hexdigest()[:32], []
    used = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            used += [file for alias in node.names for file in _module_files(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            used += [
                f for alias in node.names for f in _module_files(f"{node.module}.{alias.name}")
            ]
        elif isinstance(node, ast.Constant) and str(node.value).endswith(".html"):
            used += [file for file in path.parent.glob("*.html") if file.name == node.value]
    return syntax_hash(tree, docstrings=path in TOOLS), used


def _module_files(dotted: str) -> Iterator[Path]:
    """The files that importing this name runs: its packages', then its own."""
    parts = dotted.split(".")
    if parts[0] == PACKAGE.name:
        for depth in range(1, len(parts) + 1):
            stem = PACKAGE.joinpath(*parts[1:depth])
            yield from filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))
