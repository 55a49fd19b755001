"""Where things are in a workspace, relative to its root. dvc.yaml names the same paths."""

import os
import re
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError

PARAMS = Path("params.yaml")
LOCK = Path("dvc.lock")
CURATED = Path("data/curated")
IMAGES = CURATED / "images"
STUDENTS = Path("models/students")
REPORTS = Path("reports")
AUDITS = REPORTS / "audits"
PROBES = REPORTS / "probes"
RESPONSES = REPORTS / "responses"
RECORDS = Path("records")
PLANS = Path(".plans")
INPUTS = PLANS / "inputs"
SWEEPS = Path("sweeps")
KEPT = Path("kept")  # the user's own files, saved from among the outputs
# All that is in the folder of a teacher which only names two other models.
NAMED_PAIR = "pair.json"

# The folder of each layer whose entries other entries can name, from the top down.
LAYERS = {
    "models": Path("models/start"),
    "teachers": Path("models/teachers"),
    "traces": Path("data/traces"),
    "mined": Path("data/mined"),
}
# Stages write only in these.
OUTPUTS = (CURATED, *LAYERS.values(), STUDENTS, REPORTS, RECORDS)

# Environment variables by which flows speak to workers and to stages.
WORKER_CLONE = "REFLECTORY_WORKER_CLONE"
RESTORE_ONLY = "REFLECTORY_RESTORE_ONLY"
SWEEP_POINT = "REFLECTORY_SWEEP_POINT"
# Those by which the processes of one stage find each other.
MACHINE = "REFLECTORY_MACHINE"
LEADER = "REFLECTORY_LEADER"


def is_model(path: str) -> bool:
    return output_of(Path(path)).parent in (LAYERS["models"], LAYERS["teachers"], STUDENTS)


def is_output(path: Path) -> bool:
    """Whether it is one of a layer's results, which are read-only."""
    return output_of(path).parent in (CURATED, *LAYERS.values(), STUDENTS)


def entry_of(model: str | Path) -> str:
    """The name that params give a model, without any seed."""
    return Path(model).name.partition("-")[0]


def seed_of(teacher: Path, seed: int | str) -> Path:
    """Where a teacher with `seed: each` has one of its runs, as a model or as responses."""
    return teacher / f"{teacher.name}-{seed}"


def seeds_in(teacher: Path) -> list[Path]:
    """The runs of a teacher with `seed: each`, in order. Any other folder has none."""
    found = (run for run in teacher.glob("*-*") if output_of(run) != run)
    return sorted(found, key=lambda run: int(run.name.partition("-")[2]))


def output_of(path: Path) -> Path:
    """What DVC knows a model as, which for a teacher's seed is the folder of them all."""
    is_seed = re.fullmatch(rf"{re.escape(path.parent.name)}-\d+", path.name)
    return path.parent if is_seed and path.parent.parent == LAYERS["teachers"] else path


def has_each_seed(name: str, params: dict[str, Any]) -> bool:
    return bool(params["teachers"].get(name, {}).get("seed") == "each")


def start_of(model: Path, params: dict[str, Any]) -> Path:
    """The folder of the model that this one was trained from. An untrained one is its own."""
    layer = {STUDENTS: "students", LAYERS["teachers"]: "teachers"}.get(model.parent)
    if not (name := layer and params[layer][entry_of(model)].get("start")):
        return model
    if has_each_seed(name, params):
        return seed_of(LAYERS["teachers"] / name, model.name.partition("-")[2])
    name = params["teachers"].get(name, {}).get("after", name)
    return LAYERS["models" if name in params["models"] else "teachers"] / str(name)


def repeat_of(run: Path, number: int) -> Path:
    """Where one of a seed's repeats is, as a model or as responses. The first is the run itself."""
    return run / f"repeat-{number}" if number else run


def runs_in(model: Path) -> list[Path]:
    """A teacher's seeds or a student's repeats, relative to its folder."""
    repeats = takewhile(Path.is_dir, (repeat_of(model, number) for number in count()))
    return [run.relative_to(model) for run in seeds_in(model) or repeats]


def numbered(path: Path) -> Iterator[Path]:
    """It, and then names for further versions of it."""
    yield path
    yield from (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(2))


def lasting_root() -> Path:
    """The real workspace, also when DVC runs an experiment in a copy that it then deletes."""
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()


def checkpoints() -> Path:
    return lasting_root() / ".checkpoints"


def local_state() -> Path:
    """What belongs to this machine alone: the MLflow store, Prefect's, and locks."""
    root = lasting_root()
    if root.parent.parent.name == SWEEPS.name and (root.parents[2] / PARAMS).is_file():
        root = root.parents[2]  # a sweep's points share their workspace's
    return Path(os.environ.get("REFLECTORY_STATE") or root / ".reflectory")


def require_workspace() -> None:
    if not PARAMS.is_file():
        raise ReflectoryError(
            f"There is no {PARAMS} in {Path.cwd()}. Run this in a workspace, or make one with "
            "`reflectory init DIR`."
        )


def training_lock(stage: str) -> Path:
    return lasting_root() / ".reflectory" / "locks" / stage
