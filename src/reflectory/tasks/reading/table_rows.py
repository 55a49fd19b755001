"""Rows from CSV and TSV. Every cell stays text, so 007 is never 7."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.tasks.reading.fields import plain_key
from reflectory.tasks.reading.text import MAX_ROW_CHARACTERS, too_long

HEADER_WITHIN_LINES = 50
ONE_COLUMN = "\x1f"


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(start: str, name: str, known: Collection[str]) -> Header:
    """The first line that is made of known names. What is above it is a title or such."""
    lines = start.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]
    headers = []
    for number, line in enumerate(lines, 1):
        for delimiter in (ONE_COLUMN, ",", ";", "\t", "|"):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                headers.append(Header(number, delimiter, [cell.strip() for cell in cells]))

    def merit(header: Header) -> tuple[int, ...]:
        named = {plain_key(cell) for cell in header.names if cell}
        recognised = len(named.intersection(known))
        # Data can hold a known word too, but seldom beside nothing but names.
        if any(len(cell) > 60 or re.fullmatch(r"[-\d.]+", cell) for cell in header.names[1:]):
            recognised, named = recognised - 1, set()
        return min(recognised, 2), min(len(named), 2), -header.line, recognised, len(named)

    best = max(headers, key=merit, default=None)
    if best is None or not any(plain_key(cell) in known for cell in best.names):
        raise ReflectoryError(
            f"{name}: no header with a known column name, such as 'question', is in its first "
            f"{HEADER_WITHIN_LINES} lines. Line 1 is {lines[0][:200]!r}. Add a header, or say "
            "which columns to read with `columns`."
        )
    used = [plain_key(cell) for cell in best.names if plain_key(cell) in known]
    for repeated in (key for key in used if used.count(key) > 1):
        raise ReflectoryError(f"{name}, line {best.line}: two columns are named '{repeated}'.")
    if any(line.strip(" ,;\t") for line in lines[: best.line - 1]):
        note(f"{name}: the header is on line {best.line}. The lines above it were not read.")
    return best


def table_rows(
    blocks: Iterator[str], name: str, header: Header, known: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    names = header.names[: max(i for i, cell in enumerate(header.names) if cell) + 1]
    needed = max(i for i, cell in enumerate(names) if plain_key(cell) in known) + 1
    for line, cells in _records(blocks, name, header):
        if not any(map(str.strip, cells)) or cells == header.names:
            continue
        if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
            raise ReflectoryError(
                f"{name}, line {line} has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around a cell that holds {header.delimiter!r} or a line break."
            )
        yield line, dict(zip(names, cells, strict=False))


def _records(blocks: Iterator[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = islice(chain.from_iterable(map(io.StringIO, blocks)), header.line, None)
    number, record = header.line + 1, list[str]()
    size = 0

    def remembered() -> Iterator[str]:
        nonlocal size
        for line in lines:
            record.append(line)
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_long(f"{name}, line {number}")
            yield line

    reader = csv.reader(
        remembered(), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if header.delimiter in ",;" or len(record) > 1 or record[0].count('"') % 2:
                raise ReflectoryError(
                    f"{name}, line {number}: its quotes do not pair up ({error}). Inside a quoted "
                    'cell, write each " twice.'
                ) from None
            cells = record[0].removesuffix("\n").split(header.delimiter)  # TSV need not quote
        yield number, cells
        number, size = number + len(record), 0
        record.clear()
