"""Reading problems from a user's JSON Lines file."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.tasks.grading import last_boxed
from reflectory.tasks.numbers import parse_number
from reflectory.tasks.problems import Problem

MAX_ROW_BYTES = 1_000_000
QUESTION_KEYS = ("question", "problem", "prompt", "input")
ANSWER_KEYS = ("answer", "target")


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with its place for error messages."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ReflectoryError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_ROW_BYTES:
                raise ReflectoryError(f"{place} is longer than {MAX_ROW_BYTES:,} bytes.")
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield place, _parse_row(line, place)


def _parse_row(line: bytes, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line.decode("utf-8-sig"), parse_float=Decimal)
    except UnicodeDecodeError as error:
        raise ReflectoryError(f"{place} is not UTF-8. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise ReflectoryError(
            f"{place} is not valid JSON ({getattr(error, 'msg', error)}). "
            "The file must hold one JSON object per line."
        ) from error
    if not isinstance(row, dict):
        raise ReflectoryError(f"{place} is not a JSON object. The file must hold one per line.")
    return {key.strip().lower(): value for key, value in row.items()}


def text_field(row: dict[str, Any], keys: tuple[str, ...], place: str) -> str | None:
    """The first of these fields that the row has filled in, as text."""
    present = [key for key in keys if row.get(key) is not None]
    key = min(present, key=lambda key: not str(row[key]).strip(), default=None)
    if key is None:
        return None
    value = row[key]
    if isinstance(value, Decimal) and abs(value.adjusted()) < 100:
        return f"{value.normalize():f}"
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ReflectoryError(f"{place}: '{key}' must be text or a number, not {value!r:.60}.")
    text = str(value).strip()
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ReflectoryError(f"{place}: '{key}' holds half of a Unicode surrogate pair.")
    return text


def read_problems(path: Path) -> list[Problem]:
    problems = [_problem(row, place) for place, row in read_rows(path)]
    if not problems:
        raise ReflectoryError(f"{path} holds no problems.")
    return problems


def _problem(row: dict[str, Any], place: str) -> Problem:
    question = text_field(row, QUESTION_KEYS, place)
    if not question:
        raise ReflectoryError(
            f"{place} has no question. It needs text under one of: {', '.join(QUESTION_KEYS)}. "
            f"Its fields are: {', '.join(row) or 'none'}."
        )
    answer = text_field(row, ANSWER_KEYS, place)
    solution = text_field(row, ("solution",), place)
    if answer and "####" in answer:
        solution, answer = solution or answer, answer.rpartition("####")[2].strip()
    if not answer and solution:
        marked = re.search(r"####[ \t]*(\S+)$", solution)
        answer = last_boxed(solution) or (marked and marked[1])
    if answer and parse_number(answer) is not None and "\\" not in answer:
        answer = answer.replace(",", "")
    return Problem(question, answer or None, solution or None)
