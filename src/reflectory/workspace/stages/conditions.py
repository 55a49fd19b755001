"""How an evaluation stage tested its model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectory.evaluation.conditions import CONDITIONS, Conditions
from reflectory.storage import read_json
from reflectory.tasks.problems import Problem
from reflectory.workspace import layout
from reflectory.workspace.dependencies.fingerprints import digest
from reflectory.workspace.dvc_repo import dvc_hash
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.tracking.records import Record

TEST_SETS = layout.CURATED / "test"

Benchmarks = Mapping[str, Sequence[Problem]]


def conditions_of(record: Record, benchmarks: Benchmarks) -> Conditions:
    # Its other inputs are the user's own graders and environments.
    files = {
        path: [content]
        for path, content in record.inputs.items()
        if path != TEST_SETS.as_posix() and not layout.is_model(path)
    }
    return Conditions.of(record.params, record.code["hash"], files, benchmarks)


def without_rivals(stage: Stage) -> Record:
    """Its record, less the training problems and what grades them. Those decide no test."""

    def plan(name: str) -> dict[str, Any]:
        return read_json(layout.INPUTS / f"{name}.json")

    record, tests = stage.record, plan("files/graders/test")
    training = plan(f"rivals/{stage.key}")["files"] if "rivals" in stage.inputs.params else {}
    inputs = {
        path: content
        for path, content in record.inputs.items()
        if path in tests["files"] or not (path in training or layout.is_output(Path(path)))
    }
    code = plan("code/evaluate")["code"] | tests["code"]
    return replace(record, inputs=inputs, code={"hash": digest(code)})


def save_conditions(record: Record, benchmarks: Benchmarks, responses: Path) -> None:
    found = conditions_of(record, benchmarks)
    # A record's hash of a file may ignore comments, while the first release's is of its bytes.
    files = {path: [*hashes, dvc_hash(Path(path))] for path, hashes in found.files.items()}
    replace(found, files=files).save(responses / CONDITIONS)
