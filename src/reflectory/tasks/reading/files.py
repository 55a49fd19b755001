"""A user's data, on this machine or on the Hub, and the options for reading it."""

import codecs
import json
import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from reflectory.errors import ReflectoryError, suggest
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.tasks.graders.answers import AnswerGrader
from reflectory.tasks.graders.dispatch import AnyGrader
from reflectory.tasks.labels import are_labels, describe_labels
from reflectory.tasks.reading.answers import (
    ChoiceAnswers,
    DecimalMark,
    lacks_its_options,
    settle_choices,
    settle_numbers,
    settle_replies,
)
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.fields import Columns, Finder, Row
from reflectory.tasks.reading.hub import dataset_files
from reflectory.tasks.reading.images import files_named_in, folders_for, located
from reflectory.tasks.reading.labelled import with_label_columns
from reflectory.tasks.reading.layouts import ROLES, Layout
from reflectory.tasks.reading.paths import matching_files
from reflectory.tasks.reading.rows import RowFile
from reflectory.tasks.reading.values import with_numbers

SAMPLED_ROWS = 1000
_TOTALS = ("total", "totals", "sum", "grand total")


class DataFiles(Settings):
    """How a file or a data set is read and graded."""

    file: str | None = None
    """The path of a data file, or a pattern such as `shards/*.jsonl.gz`."""
    hub: str | None = None
    """The name of a data set on the Hugging Face Hub. Its loading script is never run."""
    subset: str | None = None
    """The subset of the Hub data set to read, if it has several."""
    split: str | None = None
    """The split of the Hub data set to read. By default it is `train`, or `test` for a
    benchmark."""
    revision: str | None = None
    """The commit of the Hub data set to read. Without one, the latest is read, and a change on
    the Hub makes the results stale."""
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The name of the sheet to read in an Excel workbook. It is needed only if several sheets
    could be meant."""
    columns: Columns = Field(default_factory=Columns)
    """Says which columns hold the question, the answer and so on, if they do not have the usual
    names."""
    image_folder: str | None = None
    """The folder that the paths of the rows' images start from. By default, it is the file's own
    folder, or else the working one."""
    encoding: str | None = None
    """The file's text encoding, such as `cp1251`. It is needed only if it cannot be told from the
    file."""
    decimal: DecimalMark | None = None
    """The decimal mark in the file's numbers. It is needed only if it cannot be told from the
    file."""
    choice_answers: ChoiceAnswers | None = None
    """Whether the answer column gives an option's `text`, or its number counted `from_0` or
    `from_1`. It is needed only if it cannot be told from the file."""
    whole_lists: bool = False
    """Whether a list or an object in the answer column is always one reference, in JSON. By
    default, each text in a list is a right answer by itself."""
    grader: AnyGrader = Field(default_factory=AnswerGrader)
    """The reward function that scores replies to these problems."""

    @field_validator("encoding")
    @classmethod
    def _is_for_text(cls, encoding: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"'{encoding}' is no text encoding, as cp1251 or gbk are") from None
        return encoding

    @model_validator(mode="after")
    def _hub_settings_apply(self) -> Self:
        if not self.hub and (self.subset or self.split or self.revision):
            raise ValueError("`subset`, `split` and `revision` are for a data set on the `hub`")
        return self

    @property
    def keeps_rows(self) -> bool:
        return self.grader.reads_rows

    def files(self, usual_split: str = "train") -> list[RowFile]:
        if self.hub:
            paths = dataset_files(self.hub, self.subset, self.split or usual_split, self.revision)
        elif not (paths := [Path(path).expanduser() for path in matching_files(self.file or "")]):
            raise ReflectoryError(f"There is no file '{self.file}' (looking from {Path.cwd()}).")
        known, has_comma = self.columns.known(*ROLES), self.decimal == "comma"
        return [RowFile(path, known, self.encoding, self.sheet, has_comma) for path in paths]

    def image_files(self) -> list[Path]:
        """Those that its rows name, as far as they exist."""
        return [
            path
            for file in (self.files() if self.file else [])
            for name in files_named_in(file, Finder(self.columns))
            if os.path.isfile(path := located(name, folders_for(file.path, self.image_folder)))  # noqa: PTH113
        ]

    def entries(self, usual_split: str = "train") -> list[Entry]:
        """One for every row. Those that cannot be used say why."""
        found = []
        for file in self.files(usual_split):
            found += self.settled(file, [entry for entry, _ in self.read(file)])
        return found

    def read(self, file: RowFile) -> Iterator[tuple[Entry, Row]]:
        rows = iter(file)
        first = list(islice(rows, SAMPLED_ROWS))
        whole_lists = self.whole_lists or self.grader.reads_whole_lists
        sample = [row for _, row in first]
        columns = with_label_columns(self.columns, sample, self.grader.needs_answer)
        folders = (
            folders_for(file.path, self.image_folder) if self.image_folder or not self.hub else []
        )
        layout = Layout(columns, sample, whole_lists, folders)
        if columns.answer != self.columns.answer:
            layout.notes["label"] = (
                f"'{columns.answer[0]}' is read as each row's answer. For another column, set "
                "`columns: {answer: NAME}`"
            )
        keys, has_question, keeps_row = dict[str, None](), False, self.keeps_rows
        for place, given in chain(first, rows):
            entry, row = layout.entry_and_row(place, given)
            entry.row = json.dumps(with_numbers(row), default=str) if keeps_row else None
            has_question |= entry.fault != "no_question"
            if len(keys) < 1000:
                keys.update(dict.fromkeys(row))
            yield entry, row
        if not keys:
            raise ReflectoryError(f"{file.name} holds no problems.")
        for role, paths in self.columns:
            if role != "ignore" and len(layout.finder.plan(tuple(keys))[role]) < len(paths):
                advice = suggest(paths[0], keys)
                raise ReflectoryError(
                    f"{file.name} lacks the {role} column {', '.join(paths)}. {advice}"
                )
        if not has_question:
            raise ReflectoryError(
                f"{file.name}: no row has a question. Its fields are: {', '.join(keys):.300}. Name "
                "the one to read, as in `columns: {question: NAME}` or `--column question=NAME`."
            )
        for remark in layout.notes.values():
            note(f"{file.name}: {remark}.")

    def settled(self, file: RowFile, entries: list[Entry]) -> list[Entry]:
        if file.delimiter and entries[-1].question.casefold().rstrip(":") in _TOTALS:
            entries[-1].fault = "total_row"
        settle_replies(entries, self.grader)
        settle_numbers(entries, file.delimiter, self.decimal)
        settle_choices(entries, self.choice_answers)
        if lacks_its_options(entries):
            unless = "Unless they are labels, see `columns`."
            note(f"{file.name}: its answers are letters, but no options were found. {unless}")
        if are_labels(answers := [e.answer for e in entries if e.answer and not e.fault]):
            note(f"{file.name}: {describe_labels(answers)}.")
        if not self.grader.needs_answer:
            for entry in entries:
                entry.answer = entry.answer or ""
        elif not any(e.answer or e.feedback for e in entries) and not all(e.fault for e in entries):
            note(f"{file.name} has no answers under a usual name. See `columns`, if it has any.")
        return entries
