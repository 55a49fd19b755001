"""Which code a stage uses, and hashes of it that ignore comments and layout."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import reflectory
from reflectory.runs.written_files import identifier
from reflectory.workspace import layout

PACKAGE = Path(reflectory.__file__).parent

# These only pass on names that other modules define. Code that imports a name from one of them
# depends on the module that defines that name, and on no other.
FACADES = {"reflectory": PACKAGE / "__init__.py", "reflectory.api": PACKAGE / "api.py"}
# These import the file readers, which most stages never call. So imports of them are not followed,
# and the `inputs` stage adds each one for the entries that use it.
SEARCH = PACKAGE / "tasks" / "environments" / "search.py"
GYM = PACKAGE / "tasks" / "gym.py"
IMPORTING = PACKAGE / "mining" / "importing.py"
OPTIONAL = (SEARCH, GYM, IMPORTING)
# A tool's docstring is shown to the model.
TOOLS = (SEARCH, SEARCH.with_name("calculator.py"), SEARCH.with_name("python.py"))
# What an outline depends on, besides the source that it outlines.
_OUTLINER = hashlib.sha256(Path(__file__).read_bytes() + sys.version.encode()).hexdigest()


def digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def code_hashes(*files: Path) -> dict[str, str]:
    """These files, and every file of the library that they can reach through imports."""
    hashes: dict[str, str] = {}
    pending, seen = list(files), {*files, *OPTIONAL, *FACADES.values()}
    while pending:
        path = pending.pop()
        hashes[_name_of(path)], used = _hash_and_imports(path.read_bytes(), path)
        pending += used - seen
        seen |= used
    return dict(sorted(hashes.items()))


@cache
def _name_of(path: Path) -> str:
    return (path.relative_to(PACKAGE.parent) if path.is_relative_to(PACKAGE) else path).as_posix()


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


def imports_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[int, str]]:
    """For each import, its number of leading dots and the dotted name of what it imports."""
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from ((level, f"{module or ''}.{a.name}".lstrip(".")) for a in names)


class _Outline(NamedTuple):
    """All that is needed of a Python file's syntax tree."""

    syntax_hash: str
    imported: list[str]
    identifiers: list[str]
    pages: list[str]  # the names of HTML files among its constants


def _outline(source: bytes, docstrings: bool) -> _Outline | None:
    """Parsing the library takes a second, in every stage. So an outline is remembered, under a
    hash of all that it was made from."""
    key = digest([_OUTLINER, docstrings, hashlib.sha256(source).hexdigest()])
    remembered = layout.local_state() / "outlines" / key
    with suppress(OSError, ValueError, TypeError):  # it is missing, or was cut short
        return _Outline(*json.loads(remembered.read_bytes()))
    if not (tree := syntax_tree(source)):
        return None
    nodes = list(ast.walk(tree))
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    outline = _Outline(
        syntax_hash(tree, docstrings),
        [name for _, name in imports_in(nodes)],
        [*set(map(identifier, nodes))],
        [text for text in constants if isinstance(text, str) and text.endswith(".html")],
    )
    with suppress(OSError):  # it only saves time
        remembered.parent.mkdir(parents=True, exist_ok=True)
        remembered.write_text(json.dumps(outline), encoding="utf-8")
    return outline


@lru_cache(maxsize=512)
def _hash_and_imports(source: bytes, path: Path) -> tuple[str, set[Path]]:
    """The file's hash, and the library's files that it uses."""
    if path.suffix != ".py" or not (outline := _outline(source, docstrings=path in TOOLS)):
        return hashlib.sha256(source).hexdigest()[:32], set()
    imported = set(outline.imported)
    if not path.is_relative_to(PACKAGE):
        imported |= _through_facades(imported, set(outline.identifiers))
    used = {file for name in imported for file in _module_files(name)}
    if outline.pages:
        used |= {page for page in path.parent.glob("*.html") if page.name in outline.pages}
    return outline.syntax_hash, used


def _through_facades(imported: set[str], identifiers: set[str]) -> set[str]:
    """The full names, in their own modules, of what a file takes from the facades."""
    names = {name.rpartition(".")[2] for name in imported if name.rpartition(".")[0] in FACADES}
    is_whole = "*" in names or not imported.isdisjoint(FACADES)  # as in `import reflectory.api`
    if not names and not is_whole:
        return set()
    exports = {
        name
        for facade in FACADES.values()
        for _, name in imports_in(ast.walk(ast.parse(facade.read_bytes())))
    }
    wanted = identifiers if is_whole else names
    found = {name for name in exports if name.rpartition(".")[2] in wanted}
    # A name that is computed, or that another file looks up, could be any of them.
    return exports if is_whole and ("getattr" in identifiers or not found) else found


@cache
def _module_files(dotted: str) -> tuple[Path, ...]:
    """The files that importing this name runs: its packages', then its own."""
    top, *inner = dotted.split(".")
    if top != PACKAGE.name:
        return ()
    stem = PACKAGE.joinpath(*inner)
    own = filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))
    return (*_module_files(dotted.rpartition(".")[0]), *own)
