"""The last run's results, in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.answer import answer
from reflectory.evaluation.report.rows import Row
from reflectory.evaluation.report.verdict import table, verdicts
from reflectory.storage import read_json
from reflectory.workspace import layout


def read_results(root: Path = Path()) -> list[Row]:
    path = root / layout.REPORTS / "summary.json"
    if not path.exists():
        raise ReflectoryError(f"There is no {path} yet. Run `dvc repro` in a workspace first.")
    rows: list[Row] = read_json(path)["results"]
    return rows


def read_verdicts(root: Path = Path()) -> list[str]:
    """The answer's paragraphs, and then each finding."""
    answered, findings = _in_words(root)
    return [*answered, *findings]


def _in_words(root: Path) -> tuple[list[str], list[str]]:
    found = read_results(root), read_json(root / layout.REPORTS / "summary.json")["comparisons"]
    return [f"{heading}: {text}" for heading, text in answer(*found).items()], verdicts(*found)


def print_table(cells: Sequence[Row]) -> None:
    heads = [*dict.fromkeys(head for row in cells for head in row)]  # a sweep may vary the measure
    shown = Table(*heads, box=box.SIMPLE_HEAD)
    for row in cells:
        shown.add_row(*(str(row.get(head, "")) for head in heads))
    Console(width=160, markup=False).print(shown)


def print_results() -> None:
    """The answer comes last, where it stays in view."""
    print_table(table(read_results()))
    answered, findings = _in_words(Path())
    print(*findings, *[""] * bool(answered), *answered, sep="\n")
    print(f"\nReport: {(layout.REPORTS / 'index.html').absolute()}")
