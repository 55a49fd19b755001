"""Traces of an expert that cannot be run here, read in the layouts that they are published in."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from reflectory.errors import ReflectoryError
from reflectory.mining.pairs import PAIRS, Pair
from reflectory.mining.stored_attempts import ImportedAttempt, attempts_in, is_open
from reflectory.mining.traces import write_traces
from reflectory.settings import require_one_of
from reflectory.tables import write_table
from reflectory.tasks.data.curation import Dropped, read_reserved
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.splits import DROPPED, read_split
from reflectory.tasks.graders.base import Grade, Response
from reflectory.tasks.graders.dispatch import as_graded, grade_responses, grader_of
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.reading.boilerplate import is_boilerplate
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.feedback import NO_LABEL, is_pair, pair_in
from reflectory.tasks.reading.fields import Finder, Row
from reflectory.tasks.reading.files import SAMPLED_ROWS, DataFiles
from reflectory.tasks.reading.values import Unusable
from reflectory.tasks.reading.verdicts import ratings_in

CONTAMINATED = (
    "every one of its questions is, or is close to, a test problem. Training on these attempts "
    "would contaminate that benchmark: import others, or test on another set."
)


@dataclass
class ImportedRow:
    entry: Entry
    attempts: list[ImportedAttempt]
    pair: tuple[str, str] | None = None  # its chosen and its rejected reply


class _Training:
    """Finds the training problem that an attempt is at. Either one may lack a system prompt."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.by_id = {problem.id: problem for problem in problems}
        self._without_system = defaultdict(list)
        for problem in self.by_id.values():
            self._without_system[_parted(problem)[1]].append(problem)

    def matching(self, asked: Problem) -> Problem | None:
        if same := self.by_id.get(asked.id):
            return same
        system, rest = _parted(asked)
        alike = self._without_system.get(rest, [])
        return alike[0] if len(alike) == 1 and is_boilerplate(system) else None


def _parted(problem: Problem) -> tuple[str, str]:
    """Its system prompt, and the id that it would have without one."""
    first, *rest = problem.messages
    if first["role"] != "system":
        return "", problem.id
    tools = "" if problem.environment else problem.tools
    return first["content"], Problem.from_messages(rest, tools=tools, seed=problem.seed).id


class ImportedTraces(DataFiles):
    """Attempts that are read from a file or a Hub data set, and not generated here."""

    problems: PositiveInt | None = None
    """The most rows to read. By default, all are read."""
    trust: Literal["both", "flags", "grader"] = "both"
    """What decides whether an attempt is correct: the file's own `flags`, the `grader`, or
    `both`, which leaves an attempt ungraded where the two disagree. A grader that is measured by a
    score cannot disagree."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        require_one_of(self, "file", "hub")
        return self

    def are_all_tested(self, tested: TestProblems) -> bool:
        asked = [e.as_problem() for file in self.files() for e, _ in self.read(file) if not e.fault]
        tested.expect_problems(asked)
        return all(map(tested.objection_to, asked))

    def run(self, training: Sequence[Problem], tested: TestProblems, out: Path) -> dict[str, float]:
        known = _Training(training)
        kept: list[tuple[Problem, ImportedAttempt]] = []
        pairs, dropped, rows = list[Pair](), list[Dropped](), list(self._rows())
        tested.expect_problems([row.entry.as_problem() for row in rows if not row.entry.fault])
        has_labels = any(row.entry.verdict is not None for row in rows)
        for row in rows:
            entry, problem = row.entry, self._problem(row.entry, known)
            is_judged = problem.answer is not None or any(a.flag is not None for a in row.attempts)
            objection = None if entry.fault else tested.objection_to(problem)
            if (
                reason := entry.fault
                or (objection and objection[0])
                or (not row.attempts and "no_attempt")
                or (has_labels and not is_judged and NO_LABEL)
            ):
                other = objection[1].question if objection else None
                dropped.append(
                    Dropped("", reason, entry.place, entry.question, entry.answer, other)
                )
            else:
                kept += [(problem, attempt) for attempt in row.attempts]
                pairs += [Pair(problem.id, problem.question, *row.pair)] if row.pair else []
        counts = Counter(f"dropped/{row.reason}" for row in dropped)
        if not kept:
            raise ReflectoryError(f"{self.file or self.hub}: {_why_none_is_kept(dropped)}")

        attempts_made = self._graded(kept, counts)
        counts["attempts"] = len(kept)
        counts["not_on_a_training_problem"] = sum(
            problem.id not in known.by_id for problem, _ in kept
        )
        write_table(out / DROPPED, Dropped, dropped)
        if pairs:  # as they are, since a reply that loses in one pair may win in another
            write_table(out / PAIRS, Pair, pairs)
        return write_traces(out, [problem for problem, _ in kept], attempts_made, counts)

    def _rows(self) -> Iterator[ImportedRow]:
        columns, finder, room = self.columns, Finder(self.columns), self.problems
        for file in self.files():
            file.known = {*file.known, *columns.known("response", "correct")}
            later = islice(self.read(file), room)
            first = list(islice(later, SAMPLED_ROWS))
            ratings = ratings_in(finder, [row for _, row in first])
            for key in (key for key in ratings if key in columns.correct):
                raise ReflectoryError(
                    f"{file.name}: '{key}' holds ratings such as {ratings[key]:g}, which do not "
                    "say whether a reply is good. Add a column of true and false, and name that."
                )
            unrated = dict.fromkeys(ratings)
            rows = [_imported(finder, entry, row | unrated) for entry, row in chain(first, later)]
            entries = [row.entry for row in rows]
            entries = self.settled(file, entries) if rows else []
            yield from (replace(row, entry=e) for row, e in zip(rows, entries, strict=True))
            room = room and room - len(rows)

    def _problem(self, entry: Entry, known: _Training) -> Problem:
        """A training problem keeps its own answer and grader, unless this entry names one."""
        answer = entry.answer if not entry.answer or self.grader.can_use(entry.answer) else None
        own = entry.as_problem(
            answer=answer, domain=entry.domain, aliases=entry.aliases, row=entry.row
        )
        problem = known.matching(own) or own
        if problem.answer is None or problem is own or "grader" in self.model_fields_set:
            answer = problem.answer if answer is None else answer
            graded = replace(own, answer=answer, domain=problem.domain, grader=self.grader.stored)
            return replace(graded, earlier=problem.earlier)
        return problem

    def _asks_grader(self, problem: Problem, imported: ImportedAttempt) -> bool:
        if problem.answer is None or imported.flag is None or self.trust == "grader":
            return problem.answer is not None
        # A mere score says neither right nor wrong, and so cannot dispute a flag.
        return self.trust == "both" and grader_of(problem).headline == "accuracy"

    def _graded(
        self, kept: list[tuple[Problem, ImportedAttempt]], counts: Counter[str]
    ) -> list[Attempt]:
        rows = [row for row, one in enumerate(kept) if self._asks_grader(*one)]
        asked = (kept[row] for row in rows)
        found = grade_responses([Response(p, i.response, not i.finished) for p, i in asked])
        grades, attempts = dict(zip(rows, found, strict=True)), []
        for row, (problem, imported) in enumerate(kept):
            verdict = grades.get(row)
            if imported.flag is not None and self.trust != "grader":
                if verdict is None or verdict.fault:
                    verdict = Grade(float(imported.flag))
                elif verdict.correct != imported.flag:
                    counts["disputed"] += 1
                    verdict = None
            attempts.append(
                as_graded(problem, imported.response, not imported.finished, 0, verdict)
            )
        return attempts


def import_traces(traces: ImportedTraces, curated: Path, out: Path) -> dict[str, float]:
    """Run it against the training and test problems that curation wrote in `curated`."""
    return traces.run(read_split(curated, "train"), read_reserved(curated), out)


def _why_none_is_kept(dropped: Sequence[Dropped]) -> str:
    if any(row.other for row in dropped):
        return CONTAMINATED
    if not dropped or any(row.reason == "no_attempt" for row in dropped):
        return "no row holds an attempt. Name their column, as in `columns: {response: NAME}`."
    return f"no row can be used. The first is dropped as {dropped[0].reason}: {dropped[0].place}."


def _imported(finder: Finder, entry: Entry, row: Row) -> ImportedRow:
    imported = ImportedRow(entry, [] if entry.fault else attempts_in(finder, row, entry))
    # An answer that was only taken from the attempt would make every attempt right.
    is_own = entry.solution and any(a.response.endswith(entry.solution) for a in imported.attempts)
    is_of_a_reply = is_own or not finder.fields(row, "solution")
    if entry.is_answer_inferred and is_of_a_reply and not entry.aliases:
        entry.answer, entry.is_answer_inferred = None, False
    if entry.fault or finder.columns.response or not is_pair(row):
        return imported

    # A pair may stand beside the attempts that it was picked from.
    has_attempts = len(imported.attempts) > 1
    try:
        pair = pair_in(row)
    except Unusable as reason:
        entry.fault = None if has_attempts else str(reason)
        return imported
    if not has_attempts:
        judged = zip(pair, (True, False), strict=True)
        imported.attempts = [ImportedAttempt(t, flag, not is_open(t)) for t, flag in judged]
    imported.pair = pair
    return imported
