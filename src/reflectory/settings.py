"""The base of every typed block of params, and the way one block names another."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from reflectory.errors import ReflectoryError, suggest

EntryKind = Literal[
    "start",
    "model",
    "pair",
    "traces",
    "golden_negatives",
    "skills",
    "pass_rates",
    "demonstrations",
    "pairs",
    "hinted_pairs",
    "refined_pairs",
    "repairs",
    "patterns",
    "steering",
    "evolved",
    "transitions",
    "regimes",
]


@dataclass(frozen=True)
class Names:
    """Marks a field whose value is the name of an entry elsewhere in the recipe."""

    kind: EntryKind
    # Set where the entry scores the student's token ids, which needs a shared vocabulary.
    scores_tokens: bool = False


class NamesDomains:
    """Marks a field whose values are domain tags of training problems."""


Mark = TypeVar("Mark")
ModelName = Annotated[str, Names("model")]
ScorerName = Annotated[str, Names("model", scores_tokens=True)]
PairName = Annotated[str, Names("pair", scores_tokens=True)]
Domains = Annotated[tuple[str, ...], NamesDomains()]


@dataclass(frozen=True)
class Reference:
    key: str
    name: str
    target: Names


class Settings(BaseModel):
    """Frozen, and refuses keys that it does not know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for key, value in given.items():
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
                # Pydantic would take true for 1.
                if isinstance(value, bool) and not _takes_bool(cls.model_fields[key].annotation):
                    raise ValueError(f"`{key}` cannot be {str(value).lower()}")
            return {
                key: cls._over_default(key, _with_paths_as_text(value))
                for key, value in given.items()
                if not (value is None and cls._is_optional_block(key))
            }
        return given

    @classmethod
    def _is_optional_block(cls, key: str) -> bool:
        """YAML reads `compute:` with nothing under it as null, which here means the default."""
        field = cls.model_fields[key]
        default = field.get_default(call_default_factory=True, validated_data={})
        return isinstance(default, Settings | dict) and NoneType not in get_args(field.annotation)

    @classmethod
    def _over_default(cls, key: str, value: Any) -> Any:
        """Setting one key of a nested block keeps what its default sets for the others."""
        default = cls.model_fields[key].default
        if isinstance(default, Settings) and isinstance(value, dict):
            lengths = {"steps", "epochs"}  # only one of the two may be set
            replaced = lengths if lengths & value.keys() else None
            return default.model_dump(exclude_unset=True, exclude=replaced) | value
        return value

    def refuse_unused(self, needed: str, *keys: str) -> None:
        """For keys that need something which these settings lack."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(
                call_default_factory=True, validated_data={}
            ):
                raise ValueError(f"`{key}` has no effect {needed}")

    def blocks(self, prefix: str = "") -> Iterator[tuple[str, "Settings"]]:
        """These settings and all within them, each with the start of its keys."""
        yield prefix, self
        for field, value in self:
            if isinstance(value, Settings):
                yield from value.blocks(f"{prefix}{field}.")
            elif isinstance(value, tuple):
                for index, item in enumerate(value):
                    if isinstance(item, Settings):
                        yield from item.blocks(f"{prefix}{field}.{index}.")

    def marked(self, kind: type[Mark], prefix: str = "") -> Iterator[tuple[str, Any, Mark]]:
        """The key, value and mark of each field that is set and has such a mark, at any depth."""
        for start, block in self.blocks(prefix):
            for field, info in type(block).model_fields.items():
                for mark in info.metadata:
                    if isinstance(mark, kind) and (value := getattr(block, field)) is not None:
                        yield start + field, value, mark

    def references(self, prefix: str = "") -> Iterator[Reference]:
        """Every entry that these settings name."""
        for key, value, mark in self.marked(Names, prefix):
            several = tuple(value.values()) if isinstance(value, dict) else value
            names = several if isinstance(several, tuple) else [several]
            yield from (Reference(key, name, mark) for name in names if isinstance(name, str))


def require_one_of(settings: Settings, *fields: str) -> None:
    if sum(getattr(settings, field) is not None for field in fields) != 1:
        raise ValueError(f"set exactly one of: {', '.join(fields)}")


def _takes_bool(annotation: Any) -> bool:
    return annotation is bool or any(
        kind in get_args(annotation) for kind in (bool, Literal[False])
    )


def _with_paths_as_text(value: Any) -> Any:
    """In Python, a folder may be a `Path` wherever params would give its name."""
    if type(value) is dict:
        return {key: _with_paths_as_text(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse(kind: Any, given: object, key: str, given_in: object) -> Any:
    """`given` as settings of this kind, or an error that names each wrong key."""
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        described = [_describe(key, given, found) for found in error.errors()]
        raise mistakes(described, given_in) from None


def mistakes(descriptions: list[str], given_in: object) -> ReflectoryError:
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
            return f"{where}: `{error['loc'][-1]}` is missing."
        case "string_pattern_mismatch":
            return f"{where}: a name is a lower-case letter, then up to 63 letters, digits or _."
        case "dict_type" | "model_type" | "model_attributes_type":
            return f"{where}: must be a map, not {error['input']!r:.60}. An empty one is {{}}."
        case "tuple_type":
            return f"{where}: must be a list, as in [a, b], not {error['input']!r:.60}."
        case "union_tag_not_found":
            return f"{where}: {error['ctx']['discriminator']} is missing."
    return f"{where}: {message} (found {error['input']!r:.60})."
