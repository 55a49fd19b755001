"""The files that curation writes. Stages read them here, and so depend on no file reader."""

from pathlib import Path
from typing import Literal

from reflectory.tables import read_table
from reflectory.tasks.problems import Problem

HELD_OUT = "held_out"
DROPPED = "dropped.parquet"
RESERVED = "reserved.parquet"  # every question that nothing may be trained on


def read_split(folder: Path, split: Literal["train", "validation"]) -> list[Problem]:
    return read_table(folder / f"{split}.parquet", Problem)


def read_benchmarks(folder: Path) -> dict[str, list[Problem]]:
    return {path.stem: read_table(path, Problem) for path in sorted(folder.glob("test/*.parquet"))}
