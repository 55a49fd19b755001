"""The models and mined data that a call from Python names: by Hub name, or by folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.lora import adapter_base
from reflectory.engine.loading.precision import Precision
from reflectory.engine.loading.resources import Resources, before
from reflectory.engine.loading.sources import ModelSource
from reflectory.engine.vllm.settings import Backend
from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.runs.hashing import folder_hash, value_hash
from reflectory.runs.output import read_record
from reflectory.settings import EntryKind, Reference, Settings, parse

ModelLike: TypeAlias = str | os.PathLike[str]
"""A name on the Hugging Face Hub (`NAME` or `NAME@REVISION`), a folder, or what `train` gave."""

Teachers: TypeAlias = Mapping[str, ModelLike | Mapping[str, ModelLike]]
"""Names for models, or for pairs that are each given as `{"before": ..., "after": ...}`."""

BackendLike: TypeAlias = str | Mapping[str, Any] | None
"""`"local"`, `"vllm"`, or a map with `"name": "vllm"` and further keys, as in params."""

# The file by which a folder is known to hold data of each kind, and the call that writes it.
_DATA: dict[EntryKind, tuple[str, str]] = {
    "traces": ("attempts.parquet", "trace(...)"),
    "demonstrations": ("demonstrations.parquet", 'trace(...) or mine("skills", ...)'),
    "golden_negatives": ("negatives.parquet", 'mine("golden_negatives", ...)'),
    "skills": ("skills.parquet", 'mine("skills", ...)'),
    "pass_rates": ("pass_rates.parquet", 'mine("pass_rates", ...)'),
    "pairs": ("pairs.parquet", 'mine("pairs", ...)'),
    "hinted_pairs": ("pairs.parquet", 'mine("hinted_pairs", ...)'),
    "refined_pairs": ("pairs.parquet", 'mine("refined_pairs", ...)'),
    "repairs": ("repairs.parquet", 'mine("repairs", ...)'),
    "patterns": ("patterns.json", 'mine("patterns", ...)'),
    "steering": ("steering.json", 'mine("steering", ...)'),
    "evolved": ("rounds.json", 'mine("evolved", ...)'),
    "transitions": ("transitions.parquet", 'mine("transitions", ...)'),
    "regimes": ("regimes.json", 'mine("regimes", ...)'),
}


def name_of(model: object, argument: str = "model") -> str:
    if not isinstance(model, str | os.PathLike):
        raise ReflectoryError(
            f"`{argument}` must be a Hub name or a folder, not a {type(model).__name__}. Save a "
            "model that is in memory, and its tokenizer, with `save_pretrained`."
        )
    name = str(os.fspath(model))
    if isinstance(model, os.PathLike) and not Path(name).expanduser().is_dir():
        raise ReflectoryError(f"`{argument}`: there is no folder {Path(name).absolute()}.")
    return name


def model_folder(name: str) -> Path:
    """A folder of that name comes before the Hub's model, as in transformers."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if not any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
            raise ReflectoryError(f"The folder '{name}' holds no model: it has no config.json.")
        _require_same_base(name, folder)
        return folder.resolve()
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ReflectoryError(f"There is no folder '{name}' (looking from {Path.cwd()}).")
    hub, _, revision = name.partition("@")
    return ModelSource(hub=hub, revision=revision or None).files(weights=True)


def _require_same_base(name: str, folder: Path) -> None:
    """An adapter that was left unmerged is right only on the weights that it was trained on."""
    base = adapter_base(folder)
    start = read_record(folder).get("start") if base else None
    if base and start and base.is_dir() and folder_hash(base) != start["hash"]:
        raise ReflectoryError(f"'{name}' is an adapter for {base}, which has changed since.")


def resources_of(
    folders: Mapping[str, Path],
    chat: Mapping[str, Any] | None,
    precision: Precision | None,
    backend: BackendLike = None,
) -> Resources:
    settings = parse(ChatSettings, chat or {}, "", "`chat`")
    precision = parse(Precision | None, precision, "", "`precision`")
    return Resources(folders, settings, precision, parse(Backend, backend, "", "`backend`"))


def backend_hash(resources: Resources) -> dict[str, str]:
    """Of those of its keys that can change a result."""
    if not (backend := resources.backend):
        return {"backend": "local"}
    return {"backend": value_hash([backend.scorers, backend.arguments])}


def folders_named_by(settings: Settings, teachers: Teachers | None = None) -> dict[str, Path]:
    """Each name in the settings, with its folder. A pair has one for its earlier model too."""
    if not isinstance(teachers := teachers or {}, Mapping):
        raise ReflectoryError(
            '`teachers` must be a dict, as in {"weak": {"before": A, "after": B}}.'
        )
    folders: dict[str, Path] = {}
    for reference in settings.references():
        try:
            folders |= _folders(reference, teachers.get(reference.name, reference.name))
        except ReflectoryError as error:
            key = "model" if reference.key == "start" else reference.key
            raise ReflectoryError(f"`{key}`: {error}") from None
    if teachers and not teachers.keys() & folders.keys():
        note("The method names none of the `teachers`, so they are not used.")
    return folders


def _folders(reference: Reference, given: ModelLike | Mapping[str, ModelLike]) -> dict[str, Path]:
    name, kind = reference.name, reference.target.kind
    if kind in _DATA:
        file, call = _DATA[kind]
        if not ((folder := Path(name).expanduser().resolve()) / file).is_file():
            raise ReflectoryError(f"'{name}' is not a folder that {call} has written.")
        return {name: folder}
    if isinstance(given, Mapping):
        if given.keys() != {"before", "after"}:
            raise ReflectoryError(f"teachers['{name}'] must have the keys `before` and `after`.")
        earlier, later = (model_folder(name_of(given[key], key)) for key in ("before", "after"))
        return {name: later, before(name): earlier}
    folder = model_folder(name_of(given, "teachers"))
    return {name: folder} | ({before(name): _start_of(name, folder)} if kind == "pair" else {})


def _start_of(name: str, folder: Path) -> Path:
    """A model that `train` saved makes a pair with the model that it started from."""
    advice = (
        f'Name both models, as in teacher="weak" with teachers={{"weak": {{"before": ..., '
        f'"after": "{name}"}}}}.'
    )
    if not (start := read_record(folder).get("start")):
        raise ReflectoryError(f"this takes a pair, and `train` did not make '{name}'. {advice}")
    try:
        if folder_hash(earlier := model_folder(start["name"])) == start["hash"]:
            return earlier
    except ReflectoryError as error:
        raise ReflectoryError(f"the start of '{name}' is gone. {error} {advice}") from None
    raise ReflectoryError(f"{start['name']} has changed since '{name}' was trained. {advice}")


def pinned_name(name: str, folder: Path) -> str:
    """One that finds the same model from any working directory, and after the Hub's has changed."""
    is_local = Path(name).expanduser().is_dir() or folder_hash(folder) != folder.name
    return str(folder) if is_local else f"{name.partition('@')[0]}@{folder.name}"
