"""Lists of dataclass records, stored as Parquet with a format version."""

import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_type_hints

from reflectory.images import store
from reflectory.images.references import START, images_in
from reflectory.storage import FORMAT, atomic_write, require_known_format

if TYPE_CHECKING:
    import polars as pl
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")

FORMAT_KEY = "reflectory_format"


def write_table(path: Path, kind: type[Record], records: Sequence[Record]) -> None:
    import polars as pl  # here, so that training without tables does not need it

    # The schema comes from the annotations, so an empty table or an all-null column keeps its type.
    hints = get_type_hints(kind)
    table = pl.DataFrame([_column(f.name, hints[f.name], records) for f in fields(kind)])
    with atomic_write(path) as scratch:
        table.write_parquet(scratch, metadata={FORMAT_KEY: str(FORMAT)})
    texts = (pl.col(pl.String), pl.col(pl.List(pl.String)).list.join(""))
    for column in table.select(*texts):
        named = column.filter(column.str.contains(START, literal=True))
        store.copy_to(
            path.parent / store.FOLDER, (one for text in named for one in images_in(text))
        )


def _column(name: str, hint: Any, records: Sequence[object]) -> "pl.Series":
    import polars as pl

    values = [getattr(record, name) for record in records]
    if hint == tuple[str, ...]:  # polars takes a hundred times longer over a Python list for each
        as_text = pl.Series(
            name, [json.dumps(texts) if texts else "[]" for texts in values], pl.String
        )
        return as_text.str.json_decode(pl.List(pl.String))
    if hint == dict[str, float]:
        return pl.Series(name, [*map(json.dumps, values)], pl.String)
    return pl.Series(name, values, (get_args(hint) or [hint])[0])


def read_table(path: Path, kind: type[Record]) -> list[Record]:
    import polars as pl

    # Polars would read brackets in a path as a glob pattern, so it gets the bytes.
    content = path.read_bytes()
    version = pl.read_parquet_metadata(content).get(FORMAT_KEY, "")
    require_known_format(int(version) if version.isdigit() else None, path)
    table = pl.read_parquet(content)
    if (images := path.parent / store.FOLDER).is_dir():
        store.look_in(images)
    hints = get_type_hints(kind)
    readers: dict[str, Callable[[Any], Any]] = {
        name: tuple if held == pl.List else json.loads
        for name, held in table.schema.items()
        if held == pl.List or hints.get(name) == dict[str, float]
    }
    rows = table.iter_rows(named=True)
    return [kind(**row | {name: read(row[name]) for name, read in readers.items()}) for row in rows]
