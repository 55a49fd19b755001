"""Where a table starts, what parts its cells, and what its columns are, with a header or not."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.tasks.reading.fields import LETTERS, plain_key
from reflectory.tasks.reading.labelled import text_and_label

HEADER_WITHIN_LINES = 50
ONE_COLUMN = "\x1f"
BETWEEN_CELLS = "\t"  # of a workbook, which is read like a table with this delimiter

_NUMBER = re.compile(r"[-+$]?\d[\d.,/ ]*%?")
_LETTER = re.compile(r"\(?[A-Ja-j]\)?")
_IDENTIFIER = re.compile(r"[\w./-]*\d[\w./-]*")


@dataclass(frozen=True)
class Header:
    line: int  # the last before the rows
    delimiter: str
    names: list[str]

    @property
    def keys(self) -> list[str]:
        """A distinct one for each column, so that no cell is lost and each keeps its position."""
        last = max(position for position, name in enumerate(self.names) if name)
        return [
            name
            if name and name not in self.names[:position]
            else f"{name or 'unnamed'} {position}"
            for position, name in enumerate(self.names[: last + 1])
        ]


@dataclass(frozen=True)
class _Record:
    """A row's cells under one guess at the delimiter."""

    first_line: int
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(position + 1 for position, cell in enumerate(self.cells) if cell)


def find_header(start: str, name: str, known: Collection[str]) -> Header:
    """The first line that is made of known names. What is above it is a title or such.

    Numbers among `known` are the positions of columns, which need no header.
    """
    tables = [_first_records(start, mark) for mark in (ONE_COLUMN, ",", ";", "\t", "|")]
    header, first_line = _header_among(tables, name, known)
    if any(line.strip(" ,;\t") for line in start.split("\n", first_line)[: first_line - 1]):
        note(f"{name}: the table starts on line {first_line}. The lines above it were not read.")
    return header


def sheet_header(rows: Mapping[int, list[str]], name: str, known: Collection[str]) -> Header:
    """As `find_header`, among a sheet's first rows, which are given by their numbers."""
    header, first_row = _header_among([_as_records(rows)], name, known)
    if min(rows) < first_row:
        note(f"{name}: the table starts on row {first_row}. The rows above it were not read.")
    return header


def has_header(rows: Mapping[int, list[str]], known: Collection[str]) -> bool:
    records, names = _as_records(rows), {key for key in known if not key.isdecimal()}
    return any(_is_header(row, records, names) for row in records)


def _as_records(rows: Mapping[int, list[str]]) -> list[_Record]:
    return [_Record(number, number, BETWEEN_CELLS, cells) for number, cells in rows.items()]


def _header_among(
    tables: list[list[_Record]], name: str, known: Collection[str]
) -> tuple[Header, int]:
    """Also returns its first line."""
    names = {key for key in known if not key.isdecimal()}
    labelled = (key for rows in tables for row in rows[:3] for key in text_and_label(row.cells))
    names |= set(map(plain_key, labelled))
    headers = [row for rows in tables for row in rows if _is_header(row, rows, names)]
    if headers:
        best = max(headers, key=lambda row: _merit(row, names))
        header, first_line = Header(best.last_line, best.delimiter, best.cells), best.first_line
        used = [plain_key(cell) for cell in best.cells if plain_key(cell) in names]
        for repeated in (key for key in used if used.count(key) > 1):
            raise ReflectoryError(f"{name}, line {first_line}: two columns are named '{repeated}'.")
        return header, first_line
    return _without_known_names(tables, name, known)


def _first_records(start: str, delimiter: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
    records, line = [], 0
    with suppress(csv.Error):
        for cells in islice(reader, HEADER_WITHIN_LINES):
            if any(cells := [cell.strip() for cell in cells]):
                records.append(_Record(line + 1, reader.line_num, delimiter, cells))
            line = reader.line_num
    return records


def _is_header(row: _Record, table: list[_Record], names: Collection[str]) -> bool:
    """A row of data can hold a known word too, as in `Which of these ...?,Inputs,Outputs,A`."""
    named = [i for i, cell in enumerate(row.cells) if plain_key(cell) in names]
    if not named or (len(named) == 1 and len(row.cells[named[0]]) == 1):
        return False
    if not any(row.cells[: named[0]]):
        return True
    others = [other for other in table if other is not row and other.width == row.width]

    def is_like_its_column(position: int, kind: str) -> bool:
        column = [_kind(other.cells[position]) for other in others]
        return _kind(row.cells[position]) == kind and 2 * column.count(kind) >= len(column)

    is_data = (
        any("\t" in cell for cell in row.cells)
        or any(is_like_its_column(position, "sentence") for position in range(named[0]))
        or (len(others) > 0 and row.width > 3 and is_like_its_column(row.width - 1, "letter"))
    )
    return not is_data


def _merit(row: _Record, names: Collection[str]) -> tuple[int, ...]:
    named = {plain_key(cell) for cell in row.cells if cell}
    recognised = len(named.intersection(names))
    if any(len(cell) > 60 or _kind(cell) == "number" for cell in row.cells[1:]):
        recognised, named = recognised - 1, set()
    return min(recognised, 2), min(len(named), 2), -row.first_line, recognised, len(named)


def _kind(cell: str) -> str:
    if _LETTER.fullmatch(cell):
        return "letter"
    if _NUMBER.fullmatch(cell):
        return "number"
    # Chinese and Japanese put no spaces between words.
    is_long = len(cell.split()) > 4 or len(re.findall("[\u3040-\u9fff]", cell)) > 8
    return (
        "sentence"
        if is_long or re.search(r"[?？؟。=]|\d ?[-+*/×] ?\d|\w \w.*[.!]$", cell)
        else "word"
    )


def _without_known_names(
    tables: list[list[_Record]], name: str, known: Collection[str]
) -> tuple[Header, int]:
    """By the positions given, or by what the cells look like. Also returns its first line."""
    rows = _best_grid(tables) or tables[0]
    if rows and any(key.isdecimal() for key in known):
        top, width = rows[0], max(row.width for row in rows)
        if _names_its_columns(rows):
            return Header(top.last_line, top.delimiter, top.cells), top.first_line
        note(f"{name} is read as having no header, so line {top.first_line} is its first row.")
        names = _evident_names(rows)  # which show where any options are
        names = names if "option A" in names else [*map(str, range(width))]
        return Header(top.first_line - 1, top.delimiter, names), top.first_line
    if rows and "question" in known and (names := _evident_names(rows)):
        top = rows[0]
        note(f"{name} has no header. Its columns are read as: {', '.join(names)}.")
        return Header(top.first_line - 1, top.delimiter, names), top.first_line
    first = tables[0][0].cells[0] if tables[0] else ""
    raise ReflectoryError(
        f"{name}: no header with a known column name, such as 'question', is in its first "
        f"{HEADER_WITHIN_LINES} lines. It starts with {first[:200]!r}. Add a header, or say which "
        "columns to read, by name or by position from 0, as in `columns: {question: 0, answer: 1}` "
        "or `--column question=0 --column answer=1`."
    )


def _best_grid(tables: list[list[_Record]]) -> list[_Record]:
    """The rows under the delimiter that gives most of them equally many cells, less any title."""
    best, most = list[_Record](), 0
    for mark in "\t;,|":  # on a tie, text is likelier to hold commas than tabs
        rows = next((rows for rows in tables if rows and rows[0].delimiter == mark), [])
        widths = Counter(row.width for row in rows if row.width > 1)
        for width, count in widths.most_common(1):
            if count > most and 2 * count >= len(rows):
                # A row that only lacks its last cells still has their delimiters, or is a question.
                is_title = [
                    row.width < width and row.cells[0][-1:] not in ("?", "？") for row in rows
                ]
                best, most = rows[is_title.index(False) :], count
    return best


def _names_its_columns(rows: list[_Record]) -> bool:
    """Whether the first row is a header of unknown names, or of 0, 1 and so on as pandas writes."""
    top = [cell for cell in rows[0].cells if cell]
    if top == [*map(str, range(len(top)))] and len(top) > 1:
        return True
    if any(_kind(cell) in ("number", "sentence") for cell in top):
        return False
    columns = (_column(rows[1:], position) for position in range(rows[0].width))
    return any(
        column and _kind(cell) == "word" and 2 * [*map(_kind, column)].count("word") < len(column)
        for cell, column in zip(rows[0].cells, columns, strict=False)
    )


def _column(rows: Sequence[_Record], position: int) -> list[str]:
    return [row.cells[position] for row in rows if position < row.width and row.cells[position]]


def _evident_names(rows: list[_Record]) -> list[str]:
    """A question and its answer, with any options between them and perhaps an id before them."""
    width = Counter(row.width for row in rows).most_common(1)[0][0]
    full = [row.cells[:width] for row in rows if row.width == width]
    has_ids = width > 2 and all(_IDENTIFIER.fullmatch(cells[0]) for cells in full)
    full = [cells[has_ids:] for cells in full]
    # A stem to complete may be as short as "Plants need".
    asking = [_kind(c[0]) == "sentence" or (len(c) > 3 and " " in c[0]) for c in full]
    if _names_its_columns(rows) or 2 * sum(asking) < len(full):
        return []
    names = ["id", "question"] if has_ids else ["question"]
    if len(full[0]) == 2:
        # It could also be a list of questions, each of which happens to hold a comma.
        are_pairs = all(_kind(a) != "sentence" or q[-1:] in "?？.。" for q, a in full)
        return [*names, "answer"] if are_pairs or rows[0].delimiter == "\t" else []
    for count in range(min(len(full[0]) - 2, len(LETTERS)), 1, -1):
        is_last = count == len(full[0]) - 2
        if all(_names_an_option(c[count + 1], c[1 : count + 1], is_last) for c in full):
            rest = range(len(names) + count + 1, width)
            return [
                *names,
                *(f"option {x}" for x in LETTERS[:count]),
                "answer",
                *(f"column {n}" for n in rest),
            ]
    return []


def _names_an_option(answer: str, options: list[str], is_last: bool) -> bool:
    """A number or an option's text does so only in the last column, where it is no option."""
    if answer.strip("()").upper() in [*LETTERS[: len(options)]]:
        return True
    are_alike = len({_kind(option) == "number" for option in options}) == 1  # unlike 7,easy,sums
    is_number = len(options) > 2 and are_alike and answer in map(str, range(len(options) + 1))
    return is_last and (answer in options or is_number)
