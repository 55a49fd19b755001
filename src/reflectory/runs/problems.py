"""Problems from a list, a `datasets.Dataset` or a file, read as a workspace reads its data."""

import copy
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from reflectory.errors import ReflectoryError
from reflectory.images import store
from reflectory.progress import note
from reflectory.runs.rows import Rows
from reflectory.runs.user_files import reload_if_edited
from reflectory.seeding import derive_seed
from reflectory.settings import parse
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.quizzes import in_quizzes
from reflectory.tasks.data.sources import Source
from reflectory.tasks.graders.base import Grader
from reflectory.tasks.labels import turns_by_answer
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.rows import RowFile

Problems: TypeAlias = Iterable[Problem | Mapping[str, Any] | str] | str | os.PathLike[str]
"""A list of `Problem`s, of dicts or of prompts; a `datasets.Dataset`; or the path of a file."""


def load_problems(
    rows: Problems | None = None, /, *, seed: int = 0, for_test: bool = False, **source: Any
) -> list[Problem]:
    """Read problems as a workspace's curation does. Rows that cannot be used are left out.

    `train` and `evaluate` call this themselves. Call it to see what they will read, or to pass
    the keys that a source has in params, such as `columns`, `environment` or `grader`.

    In a list or a `Dataset`, a row's `prompt` is what the model is shown, as in TRL. Its messages
    are all kept, and of the other columns only a list of options is added to it.

    Args:
        rows: A list of dicts or of prompts, a `datasets.Dataset`, or the path of a file. Leave it
            out if `source` says where the problems come from, as `generator="arithmetic"` does.
        seed: The random seed of a generator, and of the choice of `problems` rows.
        for_test: Take a generator's test problems, or the `test` split of a data set on the Hub.
        **source: Keys of a source in params.
    """
    return read_problems(rows, "problems", source, seed, for_test)


def image(source: Any, /) -> str:
    """Store an image, and return the text that stands for it in a question or an observation.

    Rows need none of this, because their images are found when they are read.

    Args:
        source: The path of a file, its bytes, or a Pillow image.
    """
    try:
        return store.add(source)
    except store.BadImage as error:
        raise ReflectoryError(f"The image cannot be used: {error}.") from None


def read_problems(
    rows: Problems | None,
    name: str,
    keys: Mapping[str, Any] | None = None,
    seed: int = 0,
    for_test: bool = False,
    grader: Grader | None = None,
) -> list[Problem]:
    """`name` is the argument that they were given as. `grader` is one that will replace theirs."""
    keys, listed = dict(keys or {}), None
    if isinstance(rows, str | os.PathLike):
        keys["file"] = os.fspath(rows)
    elif rows is not None or not keys:
        listed, keys["file"] = _listed(rows, name), name
        if all(isinstance(row, Problem) for row in listed) and len(keys) == 1:
            return [_checked(problem, name) for problem in listed]
    reload_if_edited([keys])
    source: _Source = parse(_Source, keys, "", f"`{name}`")
    if source.weight and not source.domain:
        raise ReflectoryError(
            "Sources with a `weight` are told apart by `domain`, so set that too."
        )
    in_memory = Rows(name, listed, source.columns) if listed else None
    source._rows, stored = in_memory, source.chosen_grader.stored
    reader = source.model_copy(update={"grader": grader}) if grader else source
    try:
        entries = reader.load(seed, for_test)
    except ReflectoryError as error:
        if "columns" not in str(error) or "columns" in keys:
            raise
        advice = "From Python, read the rows with `load_problems(rows, columns={...})` first."
        raise ReflectoryError(f"{error} {advice}") from None

    faults = [(entry.fault, entry.place) for entry in entries if entry.fault]
    left_out(faults, len(entries), name)
    environment = source.environment.stored if source.environment else ""
    problems = [
        entry.as_problem(
            answer=entry.answer,
            solution=entry.solution,
            domain=entry.domain or source.domain or "",
            aliases=entry.aliases,
            grader=stored,
            row=in_memory.whole[entry.place] if in_memory else entry.row,
            source=source.domain or "",
            weight=source.weight,
            environment=environment,
            tools=source.tools or entry.tools,
            dialogue=entry.dialogue,
        )
        for entry in entries
        if not entry.fault
    ]
    return [*in_quizzes(_chosen(problems, source, seed), seed, f"`{name}`", not for_test).values()]


def _chosen(problems: list[Problem], source: Source, seed: int) -> list[Problem]:
    if not source.per_answer and len(problems) <= (source.problems or len(problems)):
        return problems
    problems.sort(key=lambda problem: derive_seed(seed, problem.id))
    if most := source.per_answer:
        turns = turns_by_answer([problem.answer for problem in problems], most)
        problems = [
            problems[n] for n in sorted(range(len(turns)), key=turns.__getitem__) if turns[n] < 1
        ]
    return problems[: source.problems]


def apart_from(validation: Sequence[Problem], problems: list[Problem]) -> list[Problem]:
    """Without copies of the validation problems, which would make a late step look the best."""
    if not validation:
        return problems
    reserved = TestProblems(validation)
    reserved.expect_problems(problems)
    copies = dict.fromkeys(filter(reserved.objection_to, problems))
    faults = [("in_validation_set", repr(p.question[:60])) for p in problems if p in copies]
    left_out(faults, len(problems), "problems")
    return [problem for problem in problems if problem not in copies]


def left_out(faults: Sequence[tuple[str, str]], total: int, name: str) -> None:
    """Say which problems cannot be used, given the reason and the place of each."""
    first = dict(reversed(faults))
    counts = Counter(reason for reason, _ in faults)
    why = "; ".join(f"{count:,} as {why}, first: {first[why]}" for why, count in counts.items())
    if len(faults) == total:
        raise ReflectoryError(f"None of the `{name}` can be used. Left out: {why}.")
    if faults:
        note(f"Of {total:,} `{name}`, some are left out: {why}.")


def _listed(rows: Any, name: str) -> list[Any]:
    if isinstance(rows, Mapping):
        raise ReflectoryError(
            f"`{name}` is a dict with the keys {', '.join(map(str, rows)):.100}. Give a list of "
            'rows, or one split of a data set, as in dataset["train"].'
        )
    if hasattr(rows, "columns") and not hasattr(rows, "features"):
        raise ReflectoryError(f"`{name}` is a data frame. Give its rows as a list of dicts.")
    if not isinstance(rows, Iterable):
        raise ReflectoryError(f"`{name}` must be a list of rows or a Dataset, not {rows!r:.60}.")
    if not (listed := list(_with_images_as_bytes(rows))):
        raise ReflectoryError(f"`{name}` is empty.")
    return listed


def _with_images_as_bytes(rows: Any) -> Any:
    """A Dataset would decode all of its images at once."""
    features = copy.deepcopy(getattr(rows, "features", None) or {})
    inner = (getattr(feature, "feature", feature) for feature in features.values())
    images = [feature for feature in inner if type(feature).__name__ == "Image"]
    for feature in images:
        feature.decode = False
    return rows.cast(features) if images else rows


def _checked(problem: Problem, name: str) -> Problem:
    """A number is a natural answer to write in Python, and graders compare text."""
    if not isinstance(problem.question, str) or not problem.question.strip():
        raise ReflectoryError(
            f"`{name}` has a Problem whose question is {problem.question!r:.60}. It must be text; "
            "for a chat, use `Problem.from_messages`."
        )
    if problem.answer is None or isinstance(problem.answer, str):
        return problem
    return replace(problem, answer=json.dumps(problem.answer, default=str, ensure_ascii=False))


class _Source(Source):
    _rows: Any = None

    @property
    def keeps_rows(self) -> bool:
        return True  # a reward function may read any column

    def files(self, usual_split: str = "train") -> list[RowFile]:
        return [self._rows] if self._rows else super().files(usual_split)
