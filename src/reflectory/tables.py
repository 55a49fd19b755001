"""Lists of dataclass records, stored as Parquet with a format version."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, get_args, get_type_hints

import polars as pl

from reflectory.storage import FORMAT, require_known_format, written_aside

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")

FORMAT_KEY = "reflectory_format"


def write_table(path: Path, kind: type[Record], records: Sequence[Record]) -> None:
    # The schema comes from the annotations, so an empty table or an all-null column keeps its type.
    hints = get_type_hints(kind)
    schema = {f.name: (get_args(hints[f.name]) or [hints[f.name]])[0] for f in fields(kind)}
    columns = {name: [getattr(record, name) for record in records] for name in schema}
    with written_aside(path) as scratch:
        pl.DataFrame(columns, schema).write_parquet(scratch, metadata={FORMAT_KEY: str(FORMAT)})


def read_table(path: Path, kind: type[Record]) -> list[Record]:
    # Polars would read brackets in a path as a glob pattern, so it gets the bytes.
    content = path.read_bytes()
    version = pl.read_parquet_metadata(content).get(FORMAT_KEY, "")
    require_known_format(int(version) if version.isdigit() else None, path)
    return [kind(**row) for row in pl.read_parquet(content).iter_rows(named=True)]
