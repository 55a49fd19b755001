"""The `inputs` stage, which writes small files that tell DVC exactly when a stage is stale.

dvc.yaml cannot follow a name from one entry to another, nor see into an installed library. So
`inputs` writes down what each stage uses, and a layer's `plan` adds the hashes of what its
entries read. A stage depends on those files, and they change only when its own inputs do.

It runs at the start of every `dvc repro`, so it must not import torch.
"""

import subprocess
import sys
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from reflectory.storage import read_json, write_json
from reflectory.workspace import layout
from reflectory.workspace.commands import tool
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dependencies.fingerprints import OPTIONAL, PACKAGE, code_hashes, digest
from reflectory.workspace.dependencies.hub_data import dataset_commits
from reflectory.workspace.dependencies.image_files import image_hashes
from reflectory.workspace.dependencies.stage_inputs import DECODING, essential
from reflectory.workspace.dependencies.user_files import (
    WITH_METHODS,
    Uses,
    file_uses,
    hashes_of,
    hub_commits,
    method_code,
    optional_code,
)
from reflectory.workspace.dvc_repo import stage_definitions
from reflectory.workspace.outputs.additions import protect_additions
from reflectory.workspace.stages.checkpoint_cleanup import delete_spent_checkpoints
from reflectory.workspace.template import note_unmerged_edits

__all__ = ["write_inputs"]

WIRING = "reflectory.workspace.dependencies.wiring"


def write_inputs() -> None:
    """Validate params.yaml, and write each stage's settings and hashes under .plans/inputs/."""
    params = read_params()
    note_unmerged_edits()
    checked = _validate(params)
    delete_spent_checkpoints()  # only now, since a mistyped limit would delete too much
    protect_additions(stage_definitions())
    for layer, entries in checked["wiring"].items():
        write_json(layout.INPUTS / "wiring" / f"{layer}.json", {"entries": entries})
    for script in sorted(Path("stages").glob("*.py")):
        write_json(layout.INPUTS / "code" / f"{script.stem}.json", {"code": code_hashes(script)})
    _write_settings(params)
    _write_files(params, checked["limits"])
    _write_rivals(params)
    for folder in (
        *layout.LAYERS.values(),
        layout.AUDITS,
        layout.PROBES,
        *[layout.STUDENTS] * bool(params["audits"]),
        *(layout.RECORDS / s for s in ("teach", "trace", "mine", "distill")),
    ):
        _make_folder(folder)


def _write_settings(params: dict[str, Any]) -> None:
    """DVC's own `params` can neither name a key that is left out, nor ignore one within a block."""

    def write(name: str, *keys: str) -> None:
        settings = {key: essential(params, key) for key in keys}
        write_json(layout.INPUTS / f"{name}.json", {"params": settings})

    write("precision", "precision")
    for block in ("backend", "chat", "probe", "evaluation", "drift"):
        write(f"settings/{block}", block)
    write("settings/decoding", *(f"evaluation.{key}" for key in DECODING))
    write("settings/report", "seeds", *layout.LAYERS, "students", "audits")
    for layer in (*layout.LAYERS, "students", "audits"):
        for name in params[layer]:
            seeds = ["seeds"] if layout.has_each_seed(name, params) else []
            write(f"settings/{layer}/{name}", f"{layer}.{name}", *seeds)


def _write_files(params: dict[str, Any], limits: dict[str, Any]) -> None:
    uses, library, commits = file_uses(params), optional_code(params), hub_commits(params)
    datasets = dataset_commits(params)
    # Curation measures problems with each model's tokenizer, template and context.
    uses["data"] += (use for name in params["models"] for use in uses[f"models/{name}"])
    sources = {
        f"{key}/{name}": [one] for key in ("traces", "audits") for name, one in params[key].items()
    }
    sources["data"] = [
        one for key in ("train", "test") for one in (params["data"].get(key) or {}).values()
    ]
    for block, used in uses.items():
        _drop_bytecode(used)
        plan = {"files": hashes_of(used), "code": code_hashes(*library.get(block, []))}
        plan |= {"limits": limits} if block == "data" else {}
        plan |= {"commits": commits[block]} if commits.get(block) else {}
        plan |= {"datasets": datasets[block]} if block in datasets else {}
        plan |= {"images": images} if (images := image_hashes(sources.get(block, []))) else {}
        write_json(layout.INPUTS / "files" / f"{block}.json", plan)


def _write_rivals(params: dict[str, Any]) -> None:
    """Only a start has rivals, and only its test depends on how training problems are graded."""
    starts = {*params["models"], *(arm["start"] for arm in params["students"].values())}
    plan = read_json(layout.INPUTS / "files/graders/train.json")
    plan["params"] = {"rivals": essential(params, "rivals")}
    for name in (*params["models"], *params["teachers"]):
        has_rivals = name in starts and params["rivals"] is not False
        write_json(layout.INPUTS / "rivals" / f"{name}.json", plan if has_rivals else {})


def _drop_bytecode(uses: Uses) -> None:
    """Python would go on running it after an edit that leaves a module's size and time alone."""
    for path, _ in uses:
        if path.endswith(".py"):
            with suppress(OSError):
                Path(cache_from_source(Path(path).expanduser())).unlink()


def _make_folder(folder: Path) -> None:
    """DVC refuses a missing folder and warns of an empty one. An empty layer would leave either."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (placeholder := folder / ".keep").exists():
        placeholder.touch()


def _validate(params: dict[str, Any]) -> dict[str, Any]:
    """Validation needs torch, so it runs in a process of its own, and only after a change."""
    own_methods = method_code([params[layer] for layer in WITH_METHODS])
    _drop_bytecode(own_methods)
    methods = (
        *PACKAGE.glob("methods/**/*.py"),
        *(Path(path).expanduser() for path, _ in own_methods),
    )
    code = code_hashes(PACKAGE / "workspace/dependencies/wiring.py", *OPTIONAL, *methods)
    key = digest([repr(params), code, hashes_of(own_methods)])
    result = layout.local_state() / "checked" / f"{key}.json"
    if not result.exists() and subprocess.run([*tool(WIRING), result]).returncode:
        sys.exit(1)  # the check has said why
    return read_json(result)
