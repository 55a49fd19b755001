"""Collecting a recipe's results. Entries come from params: a removed one leaves files behind."""

from pathlib import Path
from typing import Any

from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.summary import Subject
from reflectory.methods.arms import Arm, NamedTeacher
from reflectory.methods.base import Untrained
from reflectory.settings import Settings
from reflectory.storage import read_json
from reflectory.workspace import layout
from reflectory.workspace.recipe import Recipe
from reflectory.workspace.records import Record, record_path


def gather_subjects(recipe: Recipe) -> list[Subject]:
    subjects = [
        Subject(name, "start", [read_responses(layout.RESPONSES / name)]) for name in recipe.models
    ]
    for name, teacher in recipe.teachers.items():
        if isinstance(teacher, Arm):
            subjects.append(_trained(recipe, name, "teacher", teacher, "teach", [name]))
        else:
            responses = read_responses(layout.RESPONSES / teacher.after)
            subjects.append(Subject(name, "teacher", [responses], tested_as=teacher.after))
    for name, arm in recipe.students.items():
        runs = [f"{name}-{seed}" for seed in recipe.seeds]
        subjects.append(_trained(recipe, name, "student", arm, "distill", runs))
    return subjects


def _trained(
    recipe: Recipe, name: str, role: str, arm: Arm, stage: str, runs: list[str]
) -> Subject:
    own = {run: Record.load(record_path(f"{stage}@{run}")) for run in runs}
    histories = {
        layout.repeat_of(Path(run), number).as_posix(): history
        for run, record in own.items()
        for number, history in enumerate([record.history, *record.further_histories])
    }
    responses = [read_responses(layout.RESPONSES / run) for run in histories]
    records = (Record.load(record_path(stage)) for stage in sorted(_stages_behind(recipe, arm)))
    # Like the arm's own, a teacher's time is that of its steps, without loading and saving.
    seconds = sum(
        sum(s["seconds"] for s in r.history) or r.metrics["cost/seconds"] for r in records
    )
    return Subject(
        name,
        role,
        responses,
        arm.last_method,
        arm.start,
        histories,
        seconds,
        specimens=own[runs[0]].specimens,
        extra_context=isinstance(arm.method, Untrained) and arm.method.adds_context,
    )


def _stages_behind(recipe: Recipe, entry: Settings) -> set[str]:
    """Those that made the teachers, traces and mined data which it reads, at any remove."""
    stages = set()
    for name in (reference.name for reference in entry.references()):
        for layer, stage in {"teachers": "teach", "traces": "trace", "mined": "mine"}.items():
            if (read := recipe.layer(layer).get(name)) and not isinstance(read, NamedTeacher):
                stages |= {f"{stage}@{name}", *_stages_behind(recipe, read)}
    return stages


def gather_probes(recipe: Recipe) -> dict[str, Any]:
    return {arm: read_json(layout.PROBES / f"{arm}.json") for arm in recipe.students}


def gather_counts(recipe: Recipe) -> dict[str, Any]:
    files = {name: recipe.folder(name) / "counts.json" for name in (*recipe.traces, *recipe.mined)}
    files = {"curated problems": layout.CURATED / "curation.json", **files}
    return {name: read_json(path)["counts"] for name, path in files.items()}
