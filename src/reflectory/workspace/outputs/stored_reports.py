"""The report of any workspace and commit, with the responses behind it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.conditions import CONDITIONS, Conditions
from reflectory.evaluation.report.summary import EvaluatedModel
from reflectory.evaluation.report.verdict import Row
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.workspace import layout
from reflectory.workspace.dvc_repo import copy_from_commit
from reflectory.workspace.results import read_results
from reflectory.workspace.stages.conditions import TEST_SETS, conditions_of
from reflectory.workspace.tracking.records import Record, record_path


@dataclass
class StoredReport:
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
        return EvaluatedModel(name, row["role"], responses, start=row.get("start"))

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
