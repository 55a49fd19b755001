"""Collecting a recipe's results. Entries come from params: a removed one leaves files behind."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.drift import read_drifts
from reflectory.evaluation.report.evaluated_models import EvaluatedModel, read_rival
from reflectory.evaluation.report.judges import sorted_judges
from reflectory.methods.arms import Arm, Student
from reflectory.methods.base import Untrained
from reflectory.storage import read_json
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import HELD_OUT
from reflectory.tasks.graders.base import Grader
from reflectory.tasks.measures import needs_score
from reflectory.workspace import layout
from reflectory.workspace.config.recipe import Recipe
from reflectory.workspace.tracking.costs import arms_cost, of_unknown_size
from reflectory.workspace.tracking.records import Record, record_path, workspace_records


def gather_subjects(recipe: Recipe) -> list[EvaluatedModel]:
    records = workspace_records()
    subjects = [
        EvaluatedModel(name, "start", [read_responses(layout.RESPONSES / name)])
        for name in recipe.models
    ]
    for name, teacher in recipe.teachers.items():
        if isinstance(teacher, Arm):
            subjects.append(_trained(recipe, records, name, "teacher", teacher, "teach", [name]))
        else:
            responses = read_responses(layout.RESPONSES / teacher.after)
            subjects.append(EvaluatedModel(name, "teacher", [responses], tested_as=teacher.after))
    for name, arm in recipe.students.items():
        runs = [f"{name}-{seed}" for seed in recipe.seeds]
        subjects.append(_trained(recipe, records, name, "student", arm, "distill", runs))
    starts = {*recipe.models, *(subject.start for subject in subjects)}
    subjects = [_with_rival(one) if one.name in starts else one for one in subjects]
    scored = {
        benchmark
        for benchmark, grader in _test_graders(recipe.data).items()
        if grader.has_open_measure
        and needs_score([attempt for one in subjects for attempt in one.attempts(benchmark)])
    }
    return [one.scored_on(scored) for one in subjects]


def _with_rival(start: EvaluatedModel) -> EvaluatedModel:
    runs = [layout.RESPONSES / run for run in start.histories or [start.tested_as or start.name]]
    return replace(start, rival=read_rival(start.name, runs))


def _trained(
    recipe: Recipe,
    records: list[Record],
    name: str,
    role: str,
    arm: Arm,
    stage: str,
    runs: list[str],
) -> EvaluatedModel:
    own = {run: Record.load(record_path(f"{stage}@{run}")) for run in runs}

    def place(run: Path, number: int) -> Path:
        if recipe.has_each_seed(name):
            return layout.seed_of(run, sorted(recipe.seeds)[number])
        return layout.repeat_of(run, number)

    histories = {
        place(Path(run), number).as_posix(): history
        for run, record in own.items()
        for number, history in enumerate([record.history, *record.further_histories])
    }
    responses = [read_responses(layout.RESPONSES / run) for run in histories]
    first_runs = {f"distill@{student}-{recipe.seeds[0]}" for student in recipe.students}
    students = [record for record in records if record.stage in first_runs]
    return EvaluatedModel(
        name,
        role,
        responses,
        arm.last_method,
        str(arm.answerer),
        histories,
        arms_cost([*own.values()], students, records),
        of_unknown_size(own[runs[0]], records),
        specimens=own[runs[0]].specimens,
        extra_context=isinstance(arm.method, Untrained) and arm.method.adds_context,
        shared_teachers=recipe.shared_teachers(arm) if isinstance(arm, Student) else (),
        judges=_judges(recipe.data, arm),
        drifts=read_drifts([layout.RESPONSES / run for run in histories]),
    )


def _judges(data: DataSettings, arm: Arm) -> dict[str, dict[str, list[str]]]:
    trained = [
        source.chosen_grader
        for name, source in data.train.items()
        if source.columns.domain or (source.domain or name) in arm.domains or not arm.domains
    ]
    return {name: sorted_judges(grader, trained) for name, grader in _test_graders(data).items()}


def _test_graders(data: DataSettings) -> dict[str, Grader]:
    """By benchmark. The held-out problems have none if their sources' graders differ."""
    tested = {name: source.chosen_grader for name, source in data.test.items()}
    graders = {source.chosen_grader.stored: source.chosen_grader for source in data.train.values()}
    if data.held_out_problems and len(graders) == 1:
        [tested[HELD_OUT]] = graders.values()
    return tested


def gather_probes(recipe: Recipe) -> dict[str, Any]:
    probed = recipe.students if recipe.probe else ()
    return {arm: read_json(layout.PROBES / f"{arm}.json") for arm in probed}


def gather_audits(recipe: Recipe) -> dict[str, Any]:
    return {name: read_json(layout.AUDITS / f"{name}.json") for name in recipe.audits}


def gather_counts(recipe: Recipe) -> dict[str, Any]:
    files = {name: recipe.folder(name) / "counts.json" for name in (*recipe.traces, *recipe.mined)}
    files = {"curated problems": layout.CURATED / "curation.json", **files}
    return {name: read_json(path)["counts"] for name, path in files.items()}
