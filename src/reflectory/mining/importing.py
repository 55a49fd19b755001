"""Traces of an expert that cannot be run here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from reflectory.errors import ReflectoryError
from reflectory.mining.stored import Stored, stored_attempts
from reflectory.mining.traces import write_traces
from reflectory.settings import require_one_of
from reflectory.tables import write_table
from reflectory.tasks.data.curation import Dropped, read_reserved
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.splits import DROPPED, read_split
from reflectory.tasks.grading.graders import Grade, as_graded, grade
from reflectory.tasks.problems import Attempt, Problem, question_id
from reflectory.tasks.reading.fields import Finder
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.reading.layouts import Entry

CONTAMINATED = (
    "every one of its questions is, or is close to, a test problem. Training on these attempts "
    "would contaminate that benchmark: import others, or test on another set."
)


class ImportedTraces(DataFiles):
    """Attempts that were made elsewhere."""

    problems: PositiveInt | None = None
    """The most rows to read. By default, all are read."""
    trust: Literal["both", "flags", "grader"] = "both"
    """What decides whether an attempt is correct: the file's own `flags`, the `grader`, or
    `both`, which leaves an attempt ungraded where the two disagree."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        require_one_of(self, "file", "hub")
        return self

    def are_all_tested(self, tested: TestProblems) -> bool:
        questions = [e.question for file in self.files() for e, _ in self.read(file) if not e.fault]
        tested.expect(questions)
        return all(tested.objection(question_id(question), question) for question in questions)

    def run(self, training: Sequence[Problem], tested: TestProblems, out: Path) -> dict[str, float]:
        known = {problem.id: problem for problem in training}
        kept: list[tuple[Problem, Stored]] = []
        dropped: list[Dropped] = []
        rows = list(self._rows())
        tested.expect([entry.question for entry, _ in rows if not entry.fault])
        for entry, attempts in rows:
            problem = self._problem(entry, known)
            objection = None if entry.fault else tested.objection(problem.id, problem.question)
            if (
                reason := entry.fault
                or (objection and objection[0])
                or (not attempts and "no_attempt")
            ):
                other = objection[1].question if objection else None
                dropped.append(
                    Dropped("", reason, entry.place, entry.question, entry.answer, other)
                )
            else:
                kept += [(problem, attempt) for attempt in attempts]
        counts = Counter(f"dropped/{row.reason}" for row in dropped)
        if not kept:
            cause = "no row holds an attempt. Name their column, as in `columns: {response: NAME}`."
            is_tested = any(row.other for row in dropped)
            raise ReflectoryError(
                f"{self.file or self.hub}: {CONTAMINATED if is_tested else cause}"
            )

        attempts_made = self._graded(kept, counts)
        counts["attempts"] = len(kept)
        counts["not_on_a_training_problem"] = sum(problem.id not in known for problem, _ in kept)
        write_table(out / DROPPED, Dropped, dropped)
        return write_traces(out, [problem for problem, _ in kept], attempts_made, counts)

    def _rows(self) -> Iterator[tuple[Entry, list[Stored]]]:
        finder, room = Finder(self.columns), self.problems or float("inf")
        for file in self.files():
            file.known = {*file.known, *self.columns.known("response", "correct")}
            entries, attempts = [], []
            for entry, row in self.read(file) if room else ():
                entries.append(entry)
                attempts.append(stored_attempts(finder, row, entry))
                # An answer that was only taken from the attempt would make every attempt right.
                is_own = entry.solution and any(
                    a.response.endswith(entry.solution) for a in attempts[-1]
                )
                if is_own and not finder.fields(row, "answer") and not entry.aliases:
                    entry.answer = None
                if not (room := room - 1):
                    break
            yield from zip(self.settled(file, entries) if entries else [], attempts, strict=True)

    def _problem(self, entry: Entry, known: dict[str, Problem]) -> Problem:
        """A training problem keeps its own answer and grader, unless this entry names one."""
        answer = entry.answer if not entry.answer or self.grader.can_use(entry.answer) else None
        own = Problem(entry.question, answer, None, entry.domain, entry.aliases, row=entry.row)
        problem = known.get(own.id, own)
        if problem.answer is None or problem is own or "grader" in self.model_fields_set:
            answer = problem.answer if answer is None else answer
            return replace(own, answer=answer, domain=problem.domain, grader=self.grader.stored)
        return problem

    def _graded(self, kept: list[tuple[Problem, Stored]], counts: Counter[str]) -> list[Attempt]:
        rows = [
            row
            for row, (problem, stored) in enumerate(kept)
            if problem.answer is not None and (self.trust != "flags" or stored.flag is None)
        ]
        found = grade([kept[row][0] for row in rows], [kept[row][1].response for row in rows])
        grades, attempts = dict(zip(rows, found, strict=True)), []
        for row, (problem, stored) in enumerate(kept):
            verdict = grades.get(row)
            if stored.flag is not None and self.trust != "grader":
                if verdict is None or verdict.fault:
                    verdict = Grade(float(stored.flag))
                elif (verdict.score >= 1) != stored.flag:
                    counts["disputed"] += 1
                    verdict = None
            attempts.append(as_graded(problem, stored.response, not stored.finished, 0, verdict))
        return attempts


def import_traces(traces: ImportedTraces, curated: Path, out: Path) -> dict[str, float]:
    """Run it against the training and test problems that curation wrote in `curated`."""
    return traces.run(read_split(curated, "train"), read_reserved(curated), out)
