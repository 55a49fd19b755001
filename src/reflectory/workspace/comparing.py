"""Two models or arms side by side, from any workspace and commit."""

import json
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.comparisons import compare
from reflectory.evaluation.summary import Subject
from reflectory.evaluation.verdict import compared
from reflectory.progress import note
from reflectory.workspace import layout
from reflectory.workspace.pipeline import copy_from_commit
from reflectory.workspace.results import read_results


@dataclass(frozen=True)
class _Side:
    subject: Subject
    report: tuple[Path, str | None]  # its workspace and commit
    trained: int  # how many models and arms that report compares


def print_comparison(first: str, second: str, as_json: bool) -> None:
    one, other = _load(first), _load(second)
    # Two arms of one report are one of all its pairs, and get that report's verdict.
    is_listed = one.report == other.report and one.subject.start and other.subject.start
    comparisons = max(math.comb(one.trained, 2), 1) if is_listed else 1
    rows = []
    for benchmark in sorted(one.subject.responses[0].keys() & other.subject.responses[0].keys()):
        if pair := _on_shared_problems(benchmark, one.subject, other.subject):
            rows.append(compare(pair[0], pair[1], benchmark, comparisons))
    if not rows:
        raise ReflectoryError(f"{first} and {second} share no problem in a benchmark of one name.")
    print(json.dumps(rows, indent=2) if as_json else "\n".join(map(compared, rows)))
    if not as_json and (single := rows[0]["single_seed"]):
        print(f"With one seed of {' and of '.join(single)}, seed noise is unknown.")


def _on_shared_problems(benchmark: str, *subjects: Subject) -> list[Subject]:
    asked = [
        {(a.problem_id, a.answer) for a in subject.attempts(benchmark)} for subject in subjects
    ]
    if (shared := asked[0] & asked[1]) != asked[0] | asked[1]:
        note(f"Their {benchmark} sets differ. Only the {len(shared):,} problems in both count.")

    def narrowed(subject: Subject) -> Subject:
        runs = (
            [a for a in run[benchmark] if (a.problem_id, a.answer) in shared]
            for run in subject.responses
        )
        return replace(subject, responses=[{benchmark: attempts} for attempts in runs])

    return list(map(narrowed, subjects)) if shared else []


def _load(given: str) -> _Side:
    if not (
        found := re.fullmatch(r"(?:(.+):)?([a-z]\w*(?:-\d+(?:/repeat-\d+)?)?)(?:@([^:]+))?", given)
    ):
        raise ReflectoryError(
            f"Write [WORKSPACE:]NAME[@COMMIT], as in ../other:arm@HEAD~1, not '{given}'."
        )
    workspace, name, commit = Path(found[1] or ".").expanduser().resolve(), found[2], found[3]
    with _reports_of(workspace, commit) as root:
        rows = {row["name"]: row for row in read_results(root)}
        runs = {name: row["runs"] for name, row in rows.items()}
        each = [run for every in runs.values() for run in every]
        # A seed stands for all of its repeats.
        runs = {run: [r for r in each if run in (r, r.partition("/")[0])] for run in each} | runs
        if name not in runs:
            raise ReflectoryError(f"The report has nothing named '{name}'. {suggest(name, runs)}")
        responses = [read_responses(root / layout.RESPONSES / run) for run in runs[name]]
    if not all(responses):
        raise ReflectoryError(
            f"The responses of {given} are not here. Run `dvc pull` or `dvc repro`."
        )
    start = rows[name.partition("-")[0]].get("start")
    subject = Subject(given, "student", responses, start=start)
    return _Side(subject, (workspace, commit), sum("start" in row for row in rows.values()))


@contextmanager
def _reports_of(workspace: Path, commit: str | None) -> Iterator[Path]:
    if commit is None:
        yield workspace
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in (layout.REPORTS / "summary.json", layout.RESPONSES):
            copy_from_commit(workspace, commit, path, Path(scratch) / path)
        yield Path(scratch)
