"""`reflectory.trace` and `reflectory.mine`, which make the data that some methods read."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from reflectory.engine import distributed
from reflectory.engine.loading.precision import Precision
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.methods.strategy_traces import Traces
from reflectory.mining.importing import ImportedTraces
from reflectory.mining.kinds import Miner
from reflectory.mining.traces import PROBLEMS, write_counts
from reflectory.progress import note
from reflectory.runs.grading import Grading, RewardLike
from reflectory.runs.hashing import file_hash, folder_hash, problems_hash, value_hash
from reflectory.runs.models import (
    BackendLike,
    ModelLike,
    backend_hash,
    folders_named_by,
    name_of,
    resources_of,
)
from reflectory.runs.output import OutputDir
from reflectory.runs.problems import Problems
from reflectory.settings import Settings, parse
from reflectory.tables import read_table
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.problems import Problem


def trace(
    model: ModelLike | Mapping[str, Any],
    problems: Problems,
    reward: RewardLike = None,
    *,
    output_dir: str | os.PathLike[str],
    chat: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    backend: BackendLike = None,
    overwrite: bool = False,
    **keys: Any,
) -> Path:
    """Store a model's graded attempts at the problems, and return their folder.

    Methods such as `sft` and `luffy` imitate the correct attempts, and `mine` reads them all.
    The arguments that `train` has too mean the same here.

    Args:
        model: A Hub name or a folder; an endpoint, as a map with `url` and `name`; or attempts
            that were made elsewhere, as a map with `file` or `hub`.
        **keys: The keys of an entry of `traces` in params, such as `samples` and `sampling`.
    """
    if isinstance(model, Mapping) and model.keys() & {"file", "hub"}:
        keys |= model
    else:
        keys["model"] = model if isinstance(model, Mapping) else name_of(model)
    settings, grading = parse(Traces, keys, "", "The call of `trace`"), Grading(reward)
    asked = grading.read(problems, "problems")
    resources = resources_of(folders_named_by(settings), chat, precision, backend)
    inputs = _inputs(settings, resources) | {
        **backend_hash(resources),
        "problems": problems_hash(asked),
        "reward": grading.hash(asked),
    }
    if isinstance(settings, ImportedTraces):
        read = [file.path for file in settings.files()] + settings.image_files()
        inputs["files"] = value_hash([*map(file_hash, read)])
        if grading.grader and "grader" not in keys:  # for attempts at none of the problems
            fields = {**dict(settings), "grader": grading.grader}
            settings = ImportedTraces.model_construct(settings.model_fields_set, **fields)
    source = TestProblems([]) if isinstance(settings, ImportedTraces) else resources

    def write(folder: Path) -> None:
        settings.run(asked, source, folder)

    return _stored(write, OutputDir(output_dir), inputs, resources, grading, overwrite)


def mine(
    kind: str,
    traces: str | os.PathLike[str],
    reward: Callable[..., Any] | None = None,
    *,
    output_dir: str | os.PathLike[str],
    chat: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> Path:
    """Mine stored attempts, and return the folder of the result, which a method can then name.

    The arguments that `train` has too mean the same here.

    Args:
        kind: One of `golden_negatives`, `skills`, `pass_rates`, `pairs`, `hinted_pairs`,
            `refined_pairs`, `repairs`, `patterns`, `steering`, `regimes`, `transitions` and
            `evolved`.
        traces: The folder that `trace` returned.
        reward: The function that `trace` was given, if it was given one. The kinds that generate
            new replies grade them with it: `hinted_pairs`, `repairs`, `patterns` and `evolved`.
        **keys: That kind's keys in params. One that names a model takes a Hub name or a folder.
    """
    if reward is not None and not callable(reward):
        raise ReflectoryError("Traces remember their grader. `mine` takes only a reward function.")
    settings = parse(Miner, {"kind": kind, "traces": traces, **keys}, "", "The call of `mine`")
    grading, resources = Grading(reward), resources_of(folders_named_by(settings), chat, precision)
    if grading.functions and grading.grader:
        grading.grader.check(read_table(resources.folder(settings.traces) / PROBLEMS, Problem))
    inputs = _inputs(settings, resources) | {"reward": grading.hash([])}

    def write(folder: Path) -> None:
        write_counts(folder, settings.run(resources, folder))

    return _stored(write, OutputDir(output_dir), inputs, resources, grading, overwrite)


def _inputs(settings: Settings, resources: Resources) -> dict[str, str]:
    return {
        "keys": value_hash(settings.model_dump()),
        "models or traces": value_hash(list(map(folder_hash, resources.folders.values()))),
        "chat": value_hash(resources.chat.model_dump()),
        "precision": str(resources.dtype),
    }


def _stored(
    write: Callable[[Path], None],
    out: OutputDir,
    inputs: Mapping[str, str],
    resources: Resources,
    grading: Grading,
    overwrite: bool,
) -> Path:
    distributed.init_process_group(out.folder)
    with out.locked(resources.folders):
        if out.holds(inputs) and not overwrite:
            note(f"{out.folder} already holds the result of this call.")
            return out.folder
        out.require_replaceable(out.differences(inputs), overwrite)
        with grading.in_force(out.replies, resources):
            write(out.unfinished)
        out.publish(inputs)
    return out.folder
