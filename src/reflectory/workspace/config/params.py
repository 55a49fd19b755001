"""Reading params.yaml as DVC does, and turning a block of it into typed settings."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from reflectory import settings
from reflectory.errors import ReflectoryError
from reflectory.storage import FORMAT, require_known_format
from reflectory.workspace import layout

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # with YAML's aliases expanded
# These may be left out. DVC loops over the first five, and so cannot read them as bare keys.
OPTIONAL_LAYERS = ("teachers", "traces", "mined", "students", "audits")
OPTIONAL_BLOCKS = ("chat", "probe", "evaluation", "rivals", "drift", "checkpoints", "logging")


def read_params(path: Path = layout.PARAMS) -> dict[str, Any]:
    """The file's content, with an empty map for each block that it leaves out."""
    if path == layout.PARAMS:
        layout.require_workspace()
    if path.stat().st_size > MAX_BYTES:
        raise ReflectoryError(f"{path} is larger than {MAX_BYTES:,} bytes.")
    try:
        # YAML 1.2, like DVC. Under 1.1, `1e-5` would be text and `no` would be false.
        params = YAML(typ="safe", pure=True).load(path.read_text(encoding="utf-8"))
    except UnicodeDecodeError as error:
        raise ReflectoryError(f"{path} is not UTF-8, which DVC needs. Save it as UTF-8.") from error
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        raise ReflectoryError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(params, dict):
        raise ReflectoryError(f"{path} must be a map with keys such as `data` and `models`.")
    _require_bounded(params, path)
    require_known_format(params.get("format", FORMAT), path)
    for key in OPTIONAL_LAYERS:
        if params.setdefault(key, {}) is None:
            advice = f"Delete that line, or write `{key}: {{}}`."
            raise mistakes([f"{key}: DVC cannot read this key with nothing after it. {advice}"])
    for key in ("probe", "rivals", "drift"):
        if params.get(key) is True:
            del params[key]
    return params | {key: {} for key in OPTIONAL_BLOCKS if params.get(key) is None}


def _require_bounded(params: object, path: Path) -> None:
    pending = [params]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise ReflectoryError(f"{path} expands to more than {MAX_VALUES:,} values.")


def parse(kind: Any, given: object, key: str = "", given_in: object = layout.PARAMS) -> Any:
    """`given` as settings of this kind, or an error that names each wrong key."""
    return settings.parse(kind, given, key, given_in)


def mistakes(descriptions: list[str]) -> ReflectoryError:
    return settings.mistakes(descriptions, layout.PARAMS)
