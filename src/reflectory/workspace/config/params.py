"""Reading params.yaml as DVC does, and turning a block of it into typed settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from reflectory.errors import ReflectoryError
from reflectory.storage import FORMAT, require_known_format
from reflectory.workspace import layout

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # with YAML's aliases expanded
_MAY_BE_EMPTY = ("chat", "teachers", "traces", "mined", "students", "probe", "evaluation")


def read_params(path: Path = layout.PARAMS) -> dict[str, Any]:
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
    return params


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
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        described = [_describe(key, given, found) for found in error.errors()]
        raise mistakes(described, given_in) from None


def mistakes(descriptions: list[str], given_in: object = layout.PARAMS) -> ReflectoryError:
    listed = "".join(f"\n  {description}" for description in dict.fromkeys(descriptions))
    return ReflectoryError(f"{given_in} needs correcting:{listed}")


def _describe(key: str, given: Any, error: Mapping[str, Any]) -> str:
    path = [key] if key else []
    for part in error["loc"]:
        # Pydantic also lists the member of a union that it tried, which is no key of the user's.
        if isinstance(given, list) or (isinstance(given, dict) and part in given):
            given = given[part] if isinstance(given, dict) or part < len(given) else None
            path.append(str(part))
    where, message = ".".join(path) or "top level", error["msg"].removeprefix("Value error, ")
    match error["type"]:
        case "value_error":
            return f"{where}: {message}"
        case "missing":
            missing = error["loc"][-1]
            may_be_empty = not path and missing in _MAY_BE_EMPTY
            return f"{where}: `{missing}` is missing." + f" Write `{missing}: {{}}`." * may_be_empty
        case "string_pattern_mismatch":
            return f"{where}: a name is a lower-case letter, then up to 63 letters, digits or _."
        case "dict_type" | "model_type" | "model_attributes_type":
            return f"{where}: must be a map, not {error['input']!r:.60}. An empty one is {{}}."
        case "tuple_type":
            return f"{where}: must be a list, as in [a, b], not {error['input']!r:.60}."
        case "union_tag_not_found":
            return f"{where}: {error['ctx']['discriminator']} is missing."
    return f"{where}: {message} (found {error['input']!r:.60})."
