"""Are cases that differ in one detail treated alike? The measure of MIRAGE (arXiv:2606.16562).

    asymmetry = the mean over pairs of (outcome on one side - outcome on the other)

An outcome is the grader's score. An arm's asymmetry is also compared with its start's.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.audits.base import (
    Audit,
    AuditFinding,
    Auditing,
    Difference,
    all_at_once,
    paired,
)
from reflectory.evaluation.statistics import paired_gain
from reflectory.settings import require_one_of
from reflectory.tasks.measures import ACCURACY, SCORE
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.fields import Row, plain_key
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.reading.values import as_text

Key = tuple[str, str]  # a domain, and a pair's name within it
Outcomes = np.ndarray  # [runs, pairs, sides], with NaN where there is none


class MatchedPairs(Audit, DataFiles):
    """Cases in pairs that differ in one detail, from a file that is not curated."""

    kind: Literal["matched_pairs"]
    """The kind of audit."""
    pair: str = "pair"
    """The column that names each row's pair. The model is not shown it."""
    side: str = "side"
    """The column that names each row's side, of which there are two. The model is not shown it, so
    the detail must also be in the question."""

    @model_validator(mode="after")
    def _has_cases(self) -> Self:
        require_one_of(self, "file", "hub")
        return self

    def run(self, given: Auditing) -> list[AuditFinding]:
        sides, cases = self.cases()
        problems = [problem for pair in cases.values() for problem in pair]
        outcomes, rows = dict[str, Outcomes](), list[Difference | AuditFinding]()
        for subject in given.subjects:
            runs = [
                _outcomes(given.attempts(subject, run, problems), cases) for run in subject.runs
            ]
            outcomes[subject.name] = np.array(runs)
        for domain in dict.fromkeys(domain for domain, _ in cases):
            chosen = [key[0] == domain for key in cases]
            title = f"{sides[0]} minus {sides[1]}" + f", in {domain}" * bool(domain)
            for one in given.subjects:
                own = outcomes[one.name][:, chosen]
                rows.append(_asymmetry(one.name, title, own))
                if one.start:
                    change = f"{title}: the change from {one.start}"
                    rows.append(_asymmetry(one.name, change, own, outcomes[one.start][:, chosen]))
        if alike := sum(first.messages == second.messages for first, second in cases.values()):
            said = f"In {alike} of {len(cases)} pairs they are the same, which hides any asymmetry."
            advice = (
                f"No model is shown the column '{self.side}', so put the detail in the question."
            )
            rows.insert(0, AuditFinding("", "The two sides' prompts", said, remark=advice))
        return all_at_once(rows)

    def cases(self) -> tuple[list[str], dict[Key, list[Problem]]]:
        """The names of the two sides, and each pair's problems in that order."""
        found = defaultdict[Key, dict[str, Problem]](dict)
        places = dict[Key, str]()
        for entry, pair, side in self._rows():
            places[key := (entry.domain, pair)] = entry.place
            if side in found[key]:
                raise ReflectoryError(f"{entry.place}: the pair '{pair}' has two rows of '{side}'.")
            kept = {"answer": entry.answer, "aliases": entry.aliases, "row": entry.row}
            found[key][side] = entry.as_problem(**kept, grader=self.grader.stored)
        if len(sides := sorted({side for pair in found.values() for side in pair})) != 2:
            listed = ", ".join(sides)
            raise ReflectoryError(f"The column '{self.side}' must name two sides: {listed:.200}.")
        for key in (key for key, pair in found.items() if len(pair) < 2):
            raise ReflectoryError(f"{places[key]}: the pair '{key[1]}' has only this row.")
        return sides, {key: [pair[side] for side in sides] for key, pair in found.items()}

    def _rows(self) -> Iterator[tuple[Entry, str, str]]:
        hidden = {"ignore": (*self.columns.ignore, self.pair, self.side)}
        reader = self.model_copy(update={"columns": self.columns.model_copy(update=hidden)})
        for file in reader.files("test"):
            entries, rows = zip(*reader.read(file), strict=True)
            for entry, row in zip(reader.settled(file, [*entries]), rows, strict=True):
                if entry.fault:
                    raise ReflectoryError(f"{entry.place} cannot be used: {entry.fault}.")
                if entry.answer is None:
                    raise ReflectoryError(
                        f"{entry.place} has no answer. Give the audit a `grader` that measures the "
                        "outcome without one, such as a `pattern` or a `rubric`."
                    )
                yield entry, _cell(row, self.pair, entry), _cell(row, self.side, entry)


def _cell(row: Row, column: str, entry: Entry) -> str:
    cells = [value for key, value in row.items() if plain_key(key) == plain_key(column)]
    if not cells:
        raise ReflectoryError(f"{entry.place} has no column '{column}'. {suggest(column, row)}")
    if not (text := as_text(cells[0]).strip().casefold()):
        raise ReflectoryError(f"{entry.place}: its '{column}' is empty.")
    return text


def _outcomes(attempts: Sequence[Attempt], cases: dict[Key, list[Problem]]) -> list[list[float]]:
    """A reply that was cut off has none. Its score of 0 would pass for a refusal."""
    scores = [np.nan if a.truncated or a.grading_fault else a.score for a in attempts]
    by_case = np.array(scores, dtype=float).reshape(len(cases), 2, -1)  # [pairs, sides, samples]
    return [[fmean(own[~np.isnan(own)].tolist() or [np.nan]) for own in pair] for pair in by_case]


def _asymmetry(name: str, title: str, *models: Outcomes) -> Difference | AuditFinding:
    """Of one model or, with two, the first's less the second's."""
    every = np.concatenate(models)
    whole = ~np.isnan(every).any((0, 2))
    lost = f"{(~whole).sum()} of {len(whole)} pairs had a reply that was cut off or not graded."
    if whole.sum() < 2:
        return AuditFinding(name, title, "Not audited: it takes two whole pairs.", remark=lost)
    seen = every[:, whole]
    is_share = bool(seen.min() >= 0 and seen.max() <= 1)
    span = 1 if is_share else float(np.ptp(seen))
    estimate = paired(seen[..., 0], seen[..., 1], span)
    if len(models) == 2:
        ours, theirs = (own[:, whole, 0] - own[:, whole, 1] for own in models)
        estimate = partial(paired_gain, ours, theirs, span=2 * span)
    remark = "" if whole.all() else f"{lost} They are left out."
    return Difference(name, title, estimate, ACCURACY if is_share else SCORE, remark)
