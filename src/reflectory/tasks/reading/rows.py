"""A file's rows, whatever its format. The content decides that, never the name."""

import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.tasks.reading.fields import Row, plain_key
from reflectory.tasks.reading.json_rows import json_rows
from reflectory.tasks.reading.table_rows import find_header, table_rows
from reflectory.tasks.reading.text import text_blocks

_LOOKS_LIKE_JSON = re.compile(r'\s*(?:(?:#|//|```).*\n\s*){0,9}(?:\{|\[\s*[{\]["]|\[\n)')
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "only a Git LFS pointer to the data",
}


class RowFile:
    """`known` are the plain keys of interest, by which a header or a row is told from the rest."""

    def __init__(self, path: Path, known: Collection[str], encoding: str | None = None) -> None:
        self.path, self.name, self.known, self.encoding = path, str(path), known, encoding
        self.delimiter: str | None = None  # of a table, once reading has begun

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Each row, and its place for messages."""
        try:
            with self.path.open("rb") as raw:
                file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                for place, row in self._rows(file, file.peek(32)[:32]):
                    if not isinstance(row, dict):
                        raise ReflectoryError(f"{place} is not a JSON object: {row!r:.60}.")
                    yield place, row
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise ReflectoryError(f"Cannot read {self.name}: {cause}.") from error

    def _rows(self, file: Any, start: bytes) -> Iterator[tuple[str, Any]]:
        for signature, kind in _UNREADABLE.items():
            if start.startswith(signature):
                raise ReflectoryError(f"{self.name} is {kind}. Use CSV, JSON Lines or Parquet.")
        if start.startswith(b"PAR1"):
            return self._numbered("row", enumerate(self._parquet_rows(file), 1))
        blocks = text_blocks(file, start, self.name, self.encoding)
        first = next(blocks, "")
        blocks = chain([first], blocks)
        if not first.strip():
            return iter(())
        if _LOOKS_LIKE_JSON.match(first):
            return self._json_rows(blocks)
        header = find_header(first, self.name, self.known)
        self.delimiter = header.delimiter
        return self._numbered("line", table_rows(blocks, self.name, header, self.known))

    def _numbered(self, unit: str, rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[str, Any]]:
        return ((f"{self.name}, {unit} {number}", row) for number, row in rows)

    def _json_rows(self, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
        rows = json_rows(blocks, self.name)
        first = list(islice(rows, 2))
        if len(first) == 1 and (wrapped := self._rows_within(first[0][1])):
            return self._numbered("row", enumerate(wrapped, 1))
        if len(first) == 2 and first[0][0] == first[1][0]:  # an array on one line
            return self._numbered("row", enumerate((row for _, row in chain(first, rows)), 1))
        return self._numbered("line", chain(first, rows))

    def _rows_within(self, whole: Any) -> list[Any]:
        """A lone object may hold the rows: in one list, by their ids, or column by column."""
        if not isinstance(whole, dict) or not whole:
            return []
        parts = list(whole.values())
        if self._is_row(whole):
            if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
                return [{key: whole[key][index] for key in whole} for index in parts[0]]
            if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
                is_chat = any(isinstance(item, dict) for item in parts[0])
                columns = [] if is_chat else zip(*parts, strict=True)
                return [dict(zip(whole, values, strict=True)) for values in columns]
            return []
        lists = [
            k for k, part in whole.items() if isinstance(part, list) and self._is_row(*part[:1])
        ]
        if len(lists) > 1:
            raise ReflectoryError(f"{self.name} has rows under each of {lists}. Split the file.")
        return whole[lists[0]] if lists else parts if self._is_row(parts[0]) else []

    def _is_row(self, value: Any = None) -> bool:
        return isinstance(value, dict) and any(plain_key(key) in self.known for key in value)

    def _parquet_rows(self, file: Any) -> Iterator[Row]:
        import polars as pl

        try:
            table = pl.read_parquet(io.BytesIO(file.read()))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise ReflectoryError(f"{self.name} is not valid Parquet: {error}.") from error
        # As a Python float, a 32-bit 0.1 would be 0.10000000149.
        return table.cast({pl.Float32: pl.String}).iter_rows(named=True)
