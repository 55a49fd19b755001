"""All that a stage's result may depend on."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.storage import read_json
from reflectory.workspace import layout
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dependencies.file_hashes import Detail, file_hash
from reflectory.workspace.dependencies.fingerprints import code_hashes, code_path, digest
from reflectory.workspace.dvc_repo import dvc_hash

# Keys that say how work is done, and change its result by rounding at most.
_OF_ARMS = {"compute"}
_OF_BATCHES = {"micro_batch_tokens", "batch_rows"}
_BATCHED = ("training", "warm_start", "sampling")  # how the keys of such blocks end
_FREE_FORM = ("options", "arguments", "extra")  # and of maps whose keys are not ours
# As `Endpoint.DELIVERY`. Importing that would make every stage depend on the endpoints' code.
OF_ENDPOINTS = {"key_variable", "concurrency", "retries", "timeout_seconds"}
_OF_LENGTH = {"steps", "epochs", "flop_budget"}
DECODING = ("max_new_tokens", "temperature", "top_p")  # the keys of `evaluation` that probes read


@dataclass(frozen=True)
class Inputs:
    """As dvc.yaml declares them."""

    params: dict[str, Any]  # by dotted key, each as `essential` gives it
    code: dict[str, str]
    files: dict[str, str]  # path -> hash
    folders: dict[str, str]  # the recipe's name for some of those paths
    limits: dict[str, Any]  # on the lengths of problems, for curation
    recipe: dict[str, Any]  # the whole of params.yaml
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub models that graders run
    datasets: dict[str, str] = field(default_factory=dict)  # the commits of unpinned Hub data
    images: dict[str, str] = field(default_factory=dict)  # a hash of those that each file names

    @classmethod
    def declared(cls, definition: dict[str, Any]) -> "Inputs":
        """What the stage's plans say. `changes` tells whether that is still so."""
        recipe = read_params()
        params = {key: essential(recipe, key) for key in definition.get("params", [])}
        inputs = cls(params, {}, {}, {}, {}, recipe)
        for path in map(Path, definition["deps"]):
            if not path.exists():
                raise ReflectoryError(f"{path} is missing. Run `dvc repro` to make it.")
            if path.is_relative_to(layout.PLANS):
                for part, content in read_json(path).items():
                    getattr(inputs, part).update(content)
            else:
                inputs.files[path.as_posix()] = dvc_hash(path)
        return inputs

    def live(self, key: str) -> Any:
        """A declared block of params in full, with the keys that only say how work is done."""
        if key not in self.params:
            raise ReflectoryError(f"dvc.yaml does not make this stage depend on `{key}`.")
        return _look_up(self.recipe, key)

    def changes(self) -> list[str]:
        recipe, code = read_params(), code_hashes(*filter(Path.exists, map(code_path, self.code)))
        return [
            *(key for key, value in self.params.items() if essential(recipe, key) != value),
            *(name for name in {**code, **self.code} if code.get(name) != self.code.get(name)),
            *(
                path
                for path, known in self.files.items()
                if not Path(path).expanduser().exists()
                or file_hash(path, Detail.of(known)) != known
            ),
        ]

    def fingerprint(self) -> str:
        return digest([self.params, self.code, *self._read, self.images])

    def checkpoint_key(self) -> str:
        """As the fingerprint, but for any seeds, and any length, which the trainer compares."""
        params = {k: _of_any_length(block) for k, block in self.params.items() if k != "seeds"}
        return digest([params, self.code, *self._read])

    @property
    def _read(self) -> tuple[dict[str, Any], ...]:
        return self.files, self.folders, self.limits, self.commits, self.datasets


def _of_any_length(entry: Any) -> Any:
    """A model, an arm or a phase. A `corpus` is generated to fit its steps, so they stay."""
    if not isinstance(entry, dict) or entry.get("corpus"):
        return entry
    kept = dict(entry)
    for key in ("training", "warm_start"):
        if isinstance(block := entry.get(key), dict):
            kept[key] = {name: block[name] for name in block.keys() - _OF_LENGTH}
    if isinstance(entry.get("phases"), list):
        kept["phases"] = [_of_any_length(phase) for phase in entry["phases"]]
    return kept


def essential(params: dict[str, Any], key: str) -> Any:
    """What a block of params says that can change a result, in one spelling."""
    block = json.loads(json.dumps(_look_up(params, key), default=str))
    if key == "backend":
        return _essential_backend(block)
    if key in ("evaluation", "probe"):
        return _pruned({} if block is None else block, _OF_BATCHES)
    is_arm = key.count(".") == 1 and key.startswith(("students.", "teachers."))
    return _pruned(block, _OF_ARMS if is_arm else set())


def _essential_backend(given: Any) -> dict[str, Any] | None:
    """None for the default. Any other key, such as an address, only says how work is done."""
    block = given if isinstance(given, dict) else {"name": given}
    kept = {key: block[key] for key in ("name", "scorers", "arguments") if block.get(key)}
    return None if kept in ({}, {"name": "local"}) else kept


def _pruned(value: Any, unwanted: set[str]) -> Any:
    if isinstance(value, list):
        return [_pruned(item, set()) for item in value]
    if not isinstance(value, dict):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if {"url", "name"} <= value.keys():
        unwanted = OF_ENDPOINTS
    kept = {}
    for key in sorted(value.keys() - unwanted):
        within = _OF_BATCHES if key.endswith(_BATCHED) else set()
        kept[key] = value[key] if key.endswith(_FREE_FORM) else _pruned(value[key], within)
        # An empty `sampling` is the default one, whereas an empty `training` may turn a phase on.
        if key.endswith("sampling") and kept[key] in ({}, None):
            del kept[key]
    return kept


def _look_up(params: Any, key: str) -> Any:
    for part in key.split("."):
        params = params.get(part) if isinstance(params, dict) else None
    return params
