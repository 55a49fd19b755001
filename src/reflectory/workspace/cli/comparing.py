"""Two models or arms side by side, from any workspace and commit."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.benchmarks import figures, read_responses
from reflectory.evaluation.conditions import CONDITIONS, Conditions
from reflectory.evaluation.report.cautions import cut_offs, grading_faults, training_faults
from reflectory.evaluation.report.evaluated_models import EvaluatedModel, read_rival
from reflectory.evaluation.report.rows import Row
from reflectory.evaluation.report.summary import comparisons_of, pair_row
from reflectory.evaluation.report.verdict import compared
from reflectory.evaluation.statistics import ERROR_RATE, Standard, pooled_seed_noise
from reflectory.progress import note
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.tasks.measures import PREFERENCE, SCORE
from reflectory.tasks.problems import Attempt
from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import copy_from_commit
from reflectory.workspace.results import read_results
from reflectory.workspace.stages.conditions import TEST_SETS, conditions_of
from reflectory.workspace.tracking.records import Record, record_path

Shared = Mapping[str, Sequence[str]]  # by benchmark, the ids of the problems that both answered


@dataclass
class StoredReport:
    """The report of any workspace and commit, with the responses behind it."""

    workspace: Path
    commit: str | None
    scratch: Path = field(compare=False)  # where a commit's files are copied to

    @cached_property
    def rows(self) -> list[Row]:
        self._fetched(layout.REPORTS / "summary.json")
        return read_results(self._root)

    def row_of(self, name: str, benchmark: str | None = None) -> Row | None:
        """A single run has its arm's."""
        arm = name.partition("-")[0]
        found = (r for r in self.rows if r["name"] == arm and benchmark in (None, r["benchmark"]))
        return next(found, None)

    def runs_of(self, name: str) -> list[str]:
        """The folders of a model's, an arm's or one run's responses."""
        runs = {row["name"]: row["runs"] for row in self.rows}
        each = [*dict.fromkeys(run for every in runs.values() for run in every)]
        # A seed stands for all of its repeats.
        runs = {run: [r for r in each if run in (r, r.partition("/")[0])] for run in each} | runs
        of_teachers = (run for run in each if layout.entry_of(run) == Path(run).parent.name)
        runs |= {Path(run).name: [run] for run in of_teachers}
        if name not in runs:
            raise ReflectoryError(f"The report has nothing named '{name}'. {suggest(name, runs)}")
        return list(runs[name])

    def subject(self, name: str) -> EvaluatedModel:
        runs, folder = self.runs_of(name), self._fetched(layout.RESPONSES)
        responses = [read_responses(folder / run) for run in runs]
        asked = [{(b, a.problem_id) for b in run for a in run[b]} for run in responses]
        benchmarks = {row["benchmark"] for row in self.rows}
        if responses[0].keys() != benchmarks or any(ids != asked[0] for ids in asked):
            raise ReflectoryError(
                f"The responses of {name} in {self.workspace} are missing, or are not those of its "
                "report. Run `dvc pull` or `dvc repro`."
            )
        row = self.row_of(name)
        assert row
        rival = read_rival(name, [folder / run for run in runs])
        stored = EvaluatedModel(name, row["role"], responses, start=row.get("start"), rival=rival)
        return stored.scored_on(self.scored)

    @property
    def scored(self) -> set[str]:
        """The benchmarks that it judged by their mean score, which their replies need not say."""
        return {row["benchmark"] for row in self.rows if row.get("measure") == SCORE.name}

    def conditions(self, run: str) -> Conditions:
        run = run.partition("/")[0]  # a seed's repeats are tested together
        if (path := self._fetched(layout.RESPONSES) / run / CONDITIONS).exists():
            return Conditions.load(path)
        # Without that file, the stage's record has the settings and the test sets have the graders.
        row = self.row_of(run)
        assert row
        stage = "evaluate" if row["role"] == "student" else f"evaluate_{row['role']}"
        paths = record_path(f"{stage}@{run}"), record_path("curate"), TEST_SETS
        if all(self._fetched(path).exists() for path in paths):
            tested, curated = (Record.load(self._root / path) for path in paths[:2])
            if tested.inputs[TEST_SETS.as_posix()] == curated.outputs[TEST_SETS.as_posix()]:
                return conditions_of(tested, read_benchmarks(self._root / layout.CURATED))
        raise ReflectoryError(
            f"Nothing shows how {run} in {self.workspace} was tested: its record or its test sets "
            "are missing or have changed. Run `dvc pull` or `dvc repro`."
        )

    @property
    def _root(self) -> Path:
        return self.scratch if self.commit else self.workspace

    def _fetched(self, path: Path) -> Path:
        if self.commit and not (self.scratch / path).exists():
            copy_from_commit(self.workspace, self.commit, path, self.scratch / path)
        return self._root / path


@dataclass(frozen=True)
class _Side:
    report: StoredReport
    name: str  # in that report
    subject: EvaluatedModel  # under the name that the user gave
    conditions: Sequence[Conditions]  # of each run


def print_comparison(first: str, second: str, as_json: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        one, other = _load(first, Path(scratch, "first")), _load(second, Path(scratch, "second"))
        shared = _shared_problems(one.subject, other.subject)
        _require_tested_alike(one, other, shared)
        # Built-in graders change between versions, so one version must mark both sides.
        regrade = len({found.code for found in (*one.conditions, *other.conditions)}) > 1
        scored = one.report.scored | other.report.scored
        one, other = (_narrowed(side, shared, regrade, scored) for side in (one, other))
        standards, count = _standards(one, other, list(shared))
    subjects = _beside(one, other), _beside(other, one)
    rows = [pair_row(*subjects, benchmark, standards[benchmark], count) for benchmark in shared]
    cautions = list(_cautions(one, other))
    if single := rows[0]["single_seed"]:
        cautions.append(f"With one seed of {' and of '.join(single)}, seed noise is unknown.")
    if as_json:
        print(json.dumps(rows, indent=2))
        for caution in cautions:
            note(caution)
    else:
        print(*map(compared, rows), *cautions, sep="\n")


def _beside(side: _Side, other: _Side) -> EvaluatedModel:
    """Preference accuracy is relative to a start, so both sides must have the same one."""
    ours, theirs = (one.subject.start or one.name for one in (side, other))
    if side.subject.start == other.name:
        return replace(side.subject, start=other.subject.name)
    is_ranked = any(scores.measure is PREFERENCE for scores in side.subject.scores.values())
    if is_ranked and theirs not in (ours, side.name):
        raise ReflectoryError(
            f"{side.subject.name} ranks replies relative to {ours}, and {other.subject.name} "
            f"relative to {theirs}, so their preference accuracies cannot be compared."
        )
    return side.subject


def _load(given: str, scratch: Path) -> _Side:
    if not (
        found := re.fullmatch(r"(?:(.+):)?([a-z]\w*(?:-\d+(?:/repeat-\d+)?)?)(?:@([^:]+))?", given)
    ):
        raise ReflectoryError(
            f"Write [WORKSPACE:]NAME[@COMMIT], as in ../other:arm@HEAD~1, not '{given}'."
        )
    workspace, name, commit = Path(found[1] or ".").expanduser().resolve(), found[2], found[3]
    report = StoredReport(workspace, commit, scratch)
    subject = replace(report.subject(name), name=given)
    return _Side(report, name, subject, list(map(report.conditions, report.runs_of(name))))


def _shared_problems(one: EvaluatedModel, other: EvaluatedModel) -> Shared:
    shared, example = {}, "They have no benchmark of the same name."
    for benchmark in sorted(one.responses[0].keys() & other.responses[0].keys()):
        ours, theirs = (_asked(subject, benchmark) for subject in (one, other))
        if both := sorted(problem_id for problem_id, _ in ours.keys() & theirs.keys()):
            shared[benchmark] = both
        if ours.keys() != theirs.keys():
            note(f"Their {benchmark} sets differ. Only the {len(both):,} problems in both count.")
            questions = (next(iter(asked.values())) for asked in (ours, theirs))
            example = f"The wording or the answers differ: {_side_by_side(*questions)}."
    if not shared:
        raise ReflectoryError(f"{one.name} and {other.name} share no problem. {example}")
    return shared


def _asked(subject: EvaluatedModel, benchmark: str) -> dict[tuple[str, str | None], str]:
    """Each question, by its id and its answer."""
    return {(a.problem_id, a.answer): a.question for a in subject.attempts(benchmark)}


def _require_tested_alike(one: _Side, other: _Side, shared: Shared) -> None:
    pairs = [(one.conditions[0], theirs) for theirs in other.conditions]
    pairs += [(ours, other.conditions[0]) for ours in one.conditions[1:]]
    found = [words for ours, theirs in pairs for words in ours.differences(theirs, shared)]
    for benchmark in shared:
        # An id ignores case, spacing and punctuation, but a model does not.
        ours, theirs = (_asked(side.subject, benchmark) for side in (one, other))
        if reworded := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
            example = _side_by_side(ours[reworded[0]], theirs[reworded[0]])
            where = f"{len(reworded):,} of {benchmark}'s problems"
            found.append(f"the wording differs in {where}: {example}")
    if found:
        listed = "".join(f"\n- {words}" for words in dict.fromkeys(found))
        raise ReflectoryError(
            f"{one.subject.name} and {other.subject.name} were tested differently, so a difference "
            f"between them would not be the models' own:{listed}\nGive both the same settings, and "
            "run `dvc repro` again."
        )


def _side_by_side(first: str, second: str) -> str:
    """From just before the place where they part."""
    alike = next(n for n in range(len(first), -1, -1) if second.startswith(first[:n]))
    start = max(alike - 20, 0)
    ours, theirs = (text[start : start + 60] for text in (first, second))
    return f"the first has {ours!r} and the second {theirs!r}"


def _narrowed(side: _Side, shared: Shared, regrade: bool, scored: set[str]) -> _Side:
    def kept(benchmark: str, attempts: Sequence[Attempt], tested: Conditions) -> list[Attempt]:
        ids = set(shared[benchmark])
        stored = [attempt for attempt in attempts if attempt.problem_id in ids]
        marked = tested.regraded(benchmark, stored) if regrade else stored
        if changed := sum(a.correct != b.correct for a, b in zip(stored, marked, strict=True)):
            note(
                f"This version's grader marks {changed:,} of {side.subject.name}'s replies on "
                f"{benchmark} otherwise than its report did. Its marks are used for both sides."
            )
        return marked

    responses = [
        {benchmark: kept(benchmark, run[benchmark], tested) for benchmark in shared}
        for run, tested in zip(side.subject.responses, side.conditions, strict=True)
    ]
    return replace(side, subject=replace(side.subject, responses=responses).scored_on(scored))


def _standards(one: _Side, other: _Side, benchmarks: list[str]) -> tuple[dict[str, Standard], int]:
    """The standard on each benchmark, and the number of comparisons that it allows for."""
    first, second = (side.name.partition("-")[0] for side in (one, other))
    starts = one.subject.start, other.subject.start
    if one.report == other.report and (all(starts) or first in starts or second in starts):
        # It is one of the comparisons that their report makes, and gets that report's verdict.
        names = dict.fromkeys(row["name"] for row in one.report.rows)
        made = comparisons_of(list(map(one.report.subject, names)))
        return {b: made.standard(first, second, b) for b in benchmarks}, made.count
    return {
        benchmark: Standard(
            ERROR_RATE / len(benchmarks),
            pooled_seed_noise(side.subject.scores[benchmark].least for side in (one, other)),
        )
        for benchmark in benchmarks
    }, len(benchmarks)


def _cautions(*sides: _Side) -> Iterator[str]:
    """The report's own, for the replies that are compared."""
    rows: list[Row] = []
    for side in sides:
        for benchmark in side.subject.responses[0]:
            row = (side.report.row_of(side.name, benchmark) or {}) | {"name": side.subject.name}
            rows.append(row := row | figures(side.subject.attempts(benchmark)))
            yield from cut_offs(row, side.report.row_of(row.get("start", ""), benchmark))
    yield from training_faults(rows)
    yield from grading_faults(rows)
