"""Which of the user's own files their grader, environment, tool or method can run or read.

It is read from the source, without running it, so every machine finds the same files. Where the
source leaves open which module is meant, every one that it could be is taken.
"""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from reflectory.runs.written_files import DATA_SUFFIXES, identifier, unwritten_texts
from reflectory.workspace import layout
from reflectory.workspace.dependencies.file_hashes import Detail
from reflectory.workspace.dependencies.fingerprints import (
    PACKAGE,
    imports_in,
    syntax_tree,
)

_IMPORTS_BY_NAME = {"import_module", "__import__", "run_module", "find_spec", "resolve_name"}
_RUNS_A_FILE = {"spec_from_file_location", "SourceFileLoader", "run_path", "load_module", "exec"}
_READS_SOURCE = {"getsource", "getsourcelines", "getcomments", "getsourcefile", "linecache"}
_READS_DOCSTRINGS = {"__doc__", "getdoc", "pydoc", "doctest"}
_TAKES_THE_FOLDER = {"parent", "parents", "dirname", "with_name"}
_MAX_JOINS = 3  # how many string constants may be joined into the path of one folder


def code_files(target: str, least: Detail = Detail.SYNTAX) -> dict[str, Detail]:
    """The file of `FILE.py:NAME` and those that it can reach, with how much of each counts."""
    written = Path(target.rpartition(":")[0])
    modules = _Search(Path(os.path.normpath(written.expanduser().absolute()))).modules()
    # Code that reads text may read any module's.
    detail = max(least, *(module.reads for module in modules))
    names = [written.as_posix(), *(_named_like(written, module.path) for module in modules[1:])]
    files = {
        name: max(detail, Detail.DOCSTRINGS) if module.exposes_docstrings else detail
        for name, module in zip(names, modules, strict=True)
    }
    # A file that the code itself writes, such as a log, would make every stage stale as it ran.
    unwritten = unwritten_texts([node for module in modules for node in module.nodes])
    data = (path for module in modules for path in module.data_files(unwritten))
    files |= {_named_like(written, path): Detail.BYTES for path in data}
    return dict(sorted(files.items()))


def _named_like(written: Path, path: Path) -> str:
    """Relative where possible, so that another clone has the same name for it."""
    if path.is_relative_to(Path.cwd()) or not written.expanduser().is_absolute():
        return os.path.relpath(path)
    if not written.is_absolute() and path.is_relative_to(Path.home()):
        return f"~/{path.relative_to(Path.home())}"
    return path.as_posix()


class _Module:
    """What one file's source says of the files that it uses."""

    def __init__(self, path: Path) -> None:
        self.path = path
        tree = syntax_tree(path.read_bytes()) if path.suffix == ".py" and path.is_file() else None
        self.nodes = list(ast.walk(tree)) if tree else []
        self.identifiers = set(map(identifier, self.nodes))
        constants = (node.value for node in self.nodes if isinstance(node, ast.Constant))
        self.texts = {c for c in constants if isinstance(c, str) and c.isprintable() and c}
        self.scripts = {text for text in self.texts if text.endswith(".py")}

    @cached_property
    def moves_search_path(self) -> bool:
        """Whether it may load code from other folders than Python would look in."""
        modules = {name.partition(".")[0] for _, name in self.imports}
        edits = modules & {"sys", "site"} and self.identifiers & {"path", "addsitedir"}
        return bool(edits or self.identifiers & {"__path__", *_RUNS_A_FILE} or self.scripts)

    @cached_property
    def imports(self) -> list[tuple[int, str]]:
        """How many packages up each starts, and its dotted name, in which `*` is any module."""
        found = list(imports_in(self.nodes))
        calls = {node.func: node for node in self.nodes if isinstance(node, ast.Call)}
        for node in self.nodes:
            if identifier(node) in _IMPORTS_BY_NAME and getattr(node, "asname", True):
                found.append((0, _name_given(calls.get(node))))  # type: ignore[call-overload]
        if self.identifiers & _RUNS_A_FILE and not any(
            Path(s).stem.isidentifier() for s in self.scripts
        ):
            found.append((0, "*"))
        return found

    @cached_property
    def folders_named(self) -> list[Path]:
        """Folders whose paths can be joined from its strings, or from variables that they name."""
        texts = self.texts | {
            place for text in self.texts for place in os.environ.get(text, "").split(os.pathsep)
        }
        steps = sorted(os.path.expanduser(text) for text in texts if text.strip("./ "))  # noqa: PTH111
        starts = {
            Path.cwd(),
            Path.home(),
            *(up for p in _path_and_target(self.path) for up in p.parents),
        }
        named: set[Path] = set()
        for _ in range(_MAX_JOINS):
            joined = (os.path.normpath(start / step) for start in starts for step in steps)
            named |= (starts := set(map(Path, filter(os.path.isdir, joined))) - named)
        return sorted(named)

    def data_files(self, among: set[object]) -> Iterator[Path]:
        """The user's tables and texts that it names by one of these strings."""
        generated = [Path.cwd() / name for name in (layout.PARAMS, *layout.OUTPUTS)]
        for text in filter(lambda text: text.endswith(DATA_SUFFIXES), self.texts & among):
            above = [up for up in self.path.parents if up.is_relative_to(Path.cwd())]
            folders = {Path.cwd(), self.path.parent, *above, *self.folders_named}
            for path in map(Path, map(os.path.normpath, _files_at(text, folders))):
                yield from [] if any(map(path.is_relative_to, generated)) else [path]

    @property
    def reads(self) -> Detail:
        """How much it may read of the text of code."""
        uses = {node for node in self.nodes if identifier(node) == "__file__"}
        for node in self.nodes:
            if identifier(getattr(node, "func", node)) in _TAKES_THE_FOLDER:
                uses -= set(ast.walk(node))
        if uses or self.identifiers & _READS_SOURCE or self.path.name in self.scripts:
            return Detail.BYTES
        return (
            Detail.DOCSTRINGS
            if (self.identifiers | self.texts) & _READS_DOCSTRINGS
            else Detail.SYNTAX
        )

    @property
    def exposes_docstrings(self) -> bool:
        """Another library's decorator or base class may put a docstring into a prompt."""
        foreign = {
            alias.asname or alias.name.partition(".")[0]
            for node in self.nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if (getattr(node, "module", None) or alias.name).partition(".")[0]
            not in {*sys.stdlib_module_names, PACKAGE.name}
        }
        given = (
            part
            for node in self.nodes
            for part in (*getattr(node, "decorator_list", ()), *getattr(node, "bases", ()))
        )
        return any(identifier(node) in foreign for part in given for node in ast.walk(part))


def _name_given(call: ast.Call | None) -> str:
    """The module that a call such as `import_module(...)` names, as far as that is written out."""
    match call.args if call and not call.keywords else None:
        case [ast.Constant(str(name))] if not name.startswith("."):
            return name.partition(":")[0]
        case [ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start)))]:
            package = start.rpartition(".")[0]
            if all(map(str.isidentifier, package.split("."))):
                return f"{package}.*"
    return "*"


@dataclass
class _Search:
    first: Path
    found: dict[Path, _Module] = field(default_factory=dict)  # by real path
    listings: dict[Path, dict[str, list[Path]]] = field(default_factory=dict)

    def modules(self) -> list[_Module]:
        """A module may open further folders to all, so the search repeats until none is new."""
        files = [self.first]
        while new := [file for file in files if file.resolve() not in self.found]:
            # Of two ways to one file, the one within the workspace is taken.
            for file in sorted(new, key=lambda f: (not f.is_relative_to(Path.cwd()), f)):
                if file.resolve() not in self.found:
                    self.found[file.resolve()] = _Module(file)
            files = [Path(os.path.normpath(f)) for f in set(self._used()) if not _is_installed(f)]
        return list(self.found.values())

    def _used(self) -> Iterator[Path]:
        modules = self.found.values()
        movers = [module for module in modules if module.moves_search_path]
        own = [path.parent for path in _path_and_target(self.first)] + [Path.cwd()] * bool(movers)
        above = {
            up for mover in movers for path in _path_and_target(mover.path) for up in path.parents
        }
        likely = {*own, *(folder for mover in movers for folder in mover.folders_named)}
        likely |= {folder for folder in above if folder.is_relative_to(Path.cwd())}
        # For what is found nowhere else.
        possible = {*above, *_folders_in(Path.cwd())} if movers else set()

        for module in modules:
            for level, name in module.imports:
                packages = (
                    path.parents[level - 1 : level] for path in _path_and_target(module.path)
                )
                yield from self._files_of(name, chain(*packages)) if level else ()
        for name in {name for module in modules for level, name in module.imports if not level}:
            if name == "*":
                yield from self._files_of(name, own)
                yield from (file for folder in likely for file in folder.glob("*.py"))
            elif (roots := _roots_on_search_path(name.partition(".")[0])) is not None:
                yield from self._files_of(name, [*likely, *roots])
            else:
                yield from self._files_of(name, likely) or self._files_of(name, possible)
        for script in {script for module in modules for script in module.scripts}:
            yield from _files_at(script, likely) or _files_at(script, possible)

    def _files_of(self, name: str, roots: Iterable[Path]) -> list[Path]:
        """What importing it could run: its packages' files, then its own."""
        files: list[Path] = []
        for folder in roots:
            for part in name.split("."):
                if part == "*":
                    files += (file for inner in _folders_in(folder) for file in inner.glob("*.py"))
                if part not in (inside := self._modules_in(folder)):
                    break
                files += inside[part]
                folder /= part
                files += self._modules_in(folder).get("__init__", [])
        return files

    def _modules_in(self, folder: Path) -> dict[str, list[Path]]:
        """The files of each. A package has none of its own here."""
        if folder not in self.listings:
            listing = self.listings[folder] = {}
            with suppress(OSError):
                for path in folder.iterdir():
                    name, _, suffix = path.name.partition(".")
                    files = listing.setdefault(name, [])
                    files += [path] if f".{suffix}" in all_suffixes() and path.is_file() else []
        return self.listings[folder]


def _path_and_target(path: Path) -> list[Path]:
    """The path as it is written and, if it goes through a link, where it leads."""
    return list(dict.fromkeys([path, path.resolve()]))


def _files_at(script: str, folders: Iterable[Path]) -> list[Path]:
    places = (folder / os.path.expanduser(script) for folder in folders)  # noqa: PTH111
    return [place for place in places if os.path.isfile(place)]  # noqa: PTH113


def _roots_on_search_path(top: str) -> list[Path] | None:
    """Where PYTHONPATH or an editable install has a module. None if Python knows of none."""
    if top in sys.stdlib_module_names or top == PACKAGE.name:
        return []
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    places = spec.submodule_search_locations or filter(None, [spec.origin])
    return [Path(place).parent for place in places if not _is_installed(Path(place))]


def _is_installed(path: Path) -> bool:
    libraries = (PACKAGE, Path(os.__file__).parent)
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or any(map(path.is_relative_to, libraries))


def _folders_in(root: Path) -> Iterator[Path]:
    """It and all below it, but for what is generated, hidden, or an environment or workspace."""
    ours = (Path("stages"), Path("flows"), layout.SWEEPS, layout.KEPT, *layout.OUTPUTS)
    skipped = {Path.cwd() / name for name in ours}
    for top, folders, _ in os.walk(root):
        yield Path(top)
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__"))
            and Path(top, name) not in skipped
            and not any(
                os.path.exists(Path(top, name, mark))  # noqa: PTH110
                for mark in ("pyvenv.cfg", "conda-meta", ".dvc")
            )
        ]
