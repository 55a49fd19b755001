"""Where MLflow keeps its runs, and keeping a SQLite store sound.

MLflow builds and upgrades a database in place, in many steps, and cannot go on from one that was
interrupted. So that work is done on another file, which takes the store's name when it is whole.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from enum import Enum, auto
from itertools import product
from pathlib import Path

import mlflow.db
from alembic.script import ScriptDirectory
from filelock import FileLock
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.db.utils import Base
from sqlalchemy import URL, make_url
from sqlalchemy.exc import DatabaseError

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.workspace import layout

MIGRATIONS = Path(mlflow.__file__).parent / "store" / "db_migrations"
# The only tables that have rows before a database is finished.
BOOKKEEPING = {"alembic_version", "workspaces"}
# SQLite would apply an old file's journal to the new file of the same name.
JOURNALS = ("-journal", "-wal", "-shm")
SECONDS_TO_WAIT_FOR_A_LOCK = 20


class Condition(Enum):
    SOUND = auto()
    EMPTY = auto()  # it was never finished, so nothing was ever put in it
    OLDER = auto()  # or its upgrade was interrupted
    DAMAGED = auto()


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _uri_of(layout.local_state() / "mlflow.db")


def is_database(uri: str) -> bool:
    """Any other store is a server."""
    return uri.partition(":")[0].partition("+")[0] in DATABASE_ENGINES


def sqlite_file(uri: str) -> Path | None:
    name = make_url(uri).database if uri.startswith("sqlite") else None
    return Path(name).resolve() if name and not name.startswith((":memory:", "file:")) else None


def _uri_of(path: Path) -> str:
    return URL.create("sqlite", database=os.fspath(path)).render_as_string()


def make_ready(path: Path, repair: bool = False) -> bool:
    """Create the store if need be. Return whether an earlier one was repaired."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        condition = _examine(path, thoroughly=repair)
        if condition is Condition.SOUND:
            return False
        if condition is not Condition.EMPTY and not repair:
            fault = "damaged" if condition is Condition.DAMAGED else "from an older MLflow"
            raise ReflectoryError(f"{path} is {fault}. `reflectory sync` repairs it.")
        _require_no_writer(path)
        with _scratch_for(path) as scratch:
            if not (condition is Condition.OLDER and _upgrade_copy(path, scratch)):
                _migrate(scratch)
                if condition is not Condition.EMPTY:
                    _salvage(path, scratch)
            _replace(path, scratch)
        return condition is not Condition.EMPTY


def _examine(path: Path, thoroughly: bool) -> Condition:
    if not path.exists():
        return Condition.EMPTY
    known = [script.revision for script in ScriptDirectory(MIGRATIONS).walk_revisions()]
    with _reading(path) as database:
        tables = _tables(database)
        versions = _rows(database, "alembic_version") if "alembic_version" in tables else []
        revisions = [revision for (revision,) in versions]
        if not set(revisions) <= set(known):
            raise ReflectoryError(
                f"{path} was written by a newer MLflow than {mlflow.__version__}. Upgrade MLflow."
            )
        if thoroughly and database.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            return Condition.DAMAGED
        is_latest = revisions == known[:1]
        if is_latest and tables >= Base.metadata.tables.keys():
            return Condition.SOUND
        if not any(_rows(database, table).fetchone() for table in tables - BOOKKEEPING):
            return Condition.EMPTY
        return Condition.OLDER if revisions and not is_latest else Condition.DAMAGED
    return Condition.DAMAGED


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """The block ends quietly where it meets damage. A lock or a full disk is no damage."""
    with closing(sqlite3.connect(path, SECONDS_TO_WAIT_FOR_A_LOCK)) as database:
        try:
            yield database
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise ReflectoryError(f"Cannot use {path} just now: {error}.") from error


def _tables(database: sqlite3.Connection) -> set[str]:
    listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name for (name,) in listed}


def _columns(database: sqlite3.Connection, table: str) -> set[str]:
    return {f'"{name}"' for _, name, *_ in database.execute(f'PRAGMA table_info("{table}")')}


def _rows(database: sqlite3.Connection, table: str) -> sqlite3.Cursor:
    return database.execute(f'SELECT * FROM "{table}"')


def _require_no_writer(path: Path) -> None:
    """Another program may be halfway through building or upgrading it."""
    if path.exists():
        with _reading(path) as database:
            database.execute("BEGIN IMMEDIATE")


@contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    folder = path.with_name(f"{path.name}.partial")
    shutil.rmtree(folder, ignore_errors=True)  # of an attempt that was killed
    folder.mkdir()
    try:
        yield folder / path.name
    finally:
        shutil.rmtree(folder)


def _migrate(path: Path) -> None:
    mlflow.db.upgrade.callback(_uri_of(path))  # the command `mlflow db upgrade`


def _upgrade_copy(path: Path, scratch: Path) -> bool:
    """A migration that was interrupted fails when it is run again."""
    shutil.copyfile(path, scratch)
    with suppress(DatabaseError, ValueError, KeyError):
        _migrate(scratch)
    if _examine(scratch, thoroughly=True) is Condition.SOUND:
        return True
    scratch.unlink()
    return False


def _salvage(path: Path, scratch: Path) -> None:
    """Copy every row that can be read, with whatever users have registered, tagged or noted."""
    with closing(sqlite3.connect(scratch)) as new, new:
        # Reading a table from both ends loses only what lies between its first and last damage.
        for table, order in product(_tables(new) - {"alembic_version"}, ("ASC", "DESC")):
            with _reading(path) as old:
                old.execute("PRAGMA writable_schema = ON")  # or a file that is cut short is refused
                if shared := _columns(old, table) & _columns(new, table):
                    listed, blanks = ", ".join(shared), ", ".join("?" * len(shared))
                    new.executemany(
                        f'INSERT OR IGNORE INTO "{table}" ({listed}) VALUES ({blanks})',
                        old.execute(f'SELECT {listed} FROM "{table}" ORDER BY rowid {order}'),
                    )


def _replace(path: Path, scratch: Path) -> None:
    kept = path.with_name(f"{path.name}.{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.old")
    if path.exists():
        shutil.copy2(path, kept)
        shutil.copymode(path, scratch)
        note(f"MLflow's store was rebuilt with all that could be read. The old one is {kept}.")
    for suffix in JOURNALS:
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    scratch.replace(path)
