"""Trying a file or a grader from the command line, before a run depends on it."""

import json
from collections import Counter, defaultdict
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.tasks.graders.base import Grader, Response
from reflectory.tasks.graders.dispatch import AnyGrader
from reflectory.tasks.graders.judging import models_of
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.fields import Columns, Finder, Row, inside, plain_key
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.reading.layouts import Layout
from reflectory.tasks.reading.options import read_options
from reflectory.tasks.reading.references import answer_within, answers_in, answers_of_list
from reflectory.tasks.reading.rows import RowFile
from reflectory.tasks.reading.values import Unusable, as_text, unpacked, with_numbers
from reflectory.workspace.config.params import parse

MOST_NOTES = 20
OPTIONS = "The command"
GRADED = ("answer", "response")


def source_of(file: str, mappings: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """A command's options, as an entry of `data.train` would give them."""
    columns = defaultdict(list)
    for role, _, name in (mapping.partition("=") for mapping in mappings):
        if not name:
            raise ReflectoryError(
                f"Write --column as ROLE=NAME, like question=Frage, not '{role}'."
            )
        columns[role].append(name)
    given = {"file": file, "columns": dict(columns), **options}
    return {key: value for key, value in given.items() if value}


def print_problems(file: str, mappings: list[str], options: dict[str, Any]) -> None:
    data = parse(DataFiles, source_of(file, mappings, options), given_in=OPTIONS)
    counts: Counter[str] = Counter()
    for entry in data.entries():
        if entry.question and entry.fault != "total_row":
            answer = None if entry.fault else entry.answer
            print(json.dumps({"question": entry.question, "answer": answer or ""} | _rest(entry)))
            counts.update(read=1, unanswered=not answer)
        if entry.fault:
            counts["faulty"] += 1
            if counts["faulty"] <= MOST_NOTES:
                found = f" (the answer is {entry.answer!r:.60})" if entry.answer else ""
                note(f"{entry.place} is dropped by curation: {entry.fault}{found}.")
    dropped = f" Curation drops {counts['faulty']:,} rows as unusable." if counts["faulty"] else ""
    note(f"Read {counts['read']:,} problems, {counts['unanswered']:,} without an answer.{dropped}")


def _rest(entry: Entry) -> dict[str, Any]:
    """What only some problems have."""
    messages = entry.as_problem().messages if entry.earlier or entry.later else None
    rest = {
        "aliases": entry.aliases,
        "messages": messages,
        "tools": json.loads(entry.tools or "[]"),
    }
    return {key: value for key, value in rest.items() if value}


def print_grades(file: Path, named: str) -> None:
    try:
        given = json.loads(named) if named.startswith("{") else named
    except ValueError as error:
        raise ReflectoryError(f"--grader is not valid JSON: {error}.") from None
    grader: Grader = parse(AnyGrader, given, "--grader", given_in=OPTIONS)
    needs_answer, problems, responses = grader.needs_answer, [], []
    layout = Layout(Columns())
    for place, row in RowFile(file, Columns().known(*GRADED)):
        response = inside(row, "response")
        asked = {key: value for key, value in row.items() if plain_key(key) not in GRADED}
        entry = layout.entry(place, asked | {"answer": None})
        question = entry.question  # with its options
        try:
            references = _references(row, question, needs_answer and grader.reads_whole_lists)
            found = (*references, *answers_in(inside(row, "aliases")))
            responses.append(as_text("" if response is None else response, "response"))
        except (TypeError, UnicodeError) as error:
            raise ReflectoryError(f"{place}: {error}.") from None
        if response is None or (needs_answer and not found):
            raise ReflectoryError(
                f"{place} has no '{'response' if response is None else 'answer'}'."
            )
        answer, *aliases = found or [""]
        answer, stored = answer_within(answer) or answer, json.dumps(with_numbers(row), default=str)
        known = {"aliases": tuple(aliases), "solution": entry.solution, "row": stored}
        problems.append(entry.as_problem(answer=answer, **known))
    grader.check(problems)
    with _running_models_of(grader):
        grades = grader(list(map(Response, problems, responses)))
    for grade in grades:
        if grade.fault:
            note(f"A reply could not be graded: {grade.cause}.")
        shown: dict[str, object] = {"correct": grade.correct}
        shown |= {"score": grade.score} if grade.score != grade.correct or grade.parts else {}
        shown |= {"rewards": grade.parts} if grade.parts else {}
        print(json.dumps(shown | ({"grading_fault": grade.fault} if grade.fault else {})))


def _running_models_of(grader: Grader) -> AbstractContextManager[None]:
    if not models_of(grader):
        return nullcontext()
    # These bring in torch, which takes seconds.
    from reflectory.engine.chat.templates import ChatSettings
    from reflectory.engine.judges.running import running_judges
    from reflectory.engine.loading.resources import Resources

    return running_judges(Resources({}, ChatSettings()))


def _references(row: Row, question: str, whole_lists: bool) -> tuple[str, ...]:
    """A list is read as curation reads it. One that curation finds ambiguous holds aliases."""
    given = inside(row, "answer")
    if isinstance(unpacked(given), list):
        if whole_lists:
            return (json.dumps(with_numbers(unpacked(given)), default=str),)
        with suppress(TypeError, Unusable):
            options = read_options(Finder(Columns()), row)
            return answers_of_list("answer", given, question, options, {})
    return answers_in(given, "answer")
