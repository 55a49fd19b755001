"""The base of every typed block of params, and the way one block names another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from reflectory.errors import suggest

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
    "repairs",
    "patterns",
    "steering",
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
                if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
                    raise ValueError(f"`{key}` cannot be {str(value).lower()}")
            return {key: cls._over_default(key, value) for key, value in given.items()}
        return given

    @classmethod
    def _over_default(cls, key: str, value: Any) -> Any:
        """Setting one key of a nested block keeps what its default sets for the others."""
        default = cls.model_fields[key].default
        if isinstance(default, Settings) and isinstance(value, dict):
            return default.model_dump(exclude_unset=True) | value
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
