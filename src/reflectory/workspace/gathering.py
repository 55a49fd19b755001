"""Collecting a recipe's results. Entries come from params: a removed one leaves files behind."""

from typing import Any

from reflectory.evaluation.benchmarks import read_responses
from reflectory.evaluation.summary import Subject
from reflectory.methods.arms import Arm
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
            subjects.append(_trained(name, "teacher", teacher, "teach", [name]))
        else:
            responses = read_responses(layout.RESPONSES / teacher.after)
            subjects.append(Subject(name, "teacher", [responses]))
    for name, arm in recipe.students.items():
        runs = [f"{name}-{seed}" for seed in recipe.seeds]
        subjects.append(_trained(name, "student", arm, "distill", runs))
    return subjects


def _trained(name: str, role: str, arm: Arm, stage: str, runs: list[str]) -> Subject:
    responses = [read_responses(layout.RESPONSES / run) for run in runs]
    histories = {run: Record.load(record_path(f"{stage}@{run}")).history for run in runs}
    return Subject(name, role, responses, arm.last_method, arm.start, histories)


def gather_probes(recipe: Recipe) -> dict[str, Any]:
    return {arm: read_json(layout.PROBES / f"{arm}.json")["probes"] for arm in recipe.students}


def gather_counts(recipe: Recipe) -> dict[str, Any]:
    files = {name: recipe.folder(name) / "counts.json" for name in (*recipe.traces, *recipe.mined)}
    files = {"curated problems": layout.CURATED / "curation.json", **files}
    return {name: read_json(path)["counts"] for name, path in files.items()}
