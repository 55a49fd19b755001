"""The base of every typed block of params, and the way one block names another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from reflectory.errors import suggest

EntryKind = Literal[
    "start", "model", "pair", "traces", "golden_negatives", "skills", "demonstrations"
]


@dataclass(frozen=True)
class Names:
    """Marks a field whose value is the name of an entry elsewhere in the recipe."""

    kind: EntryKind
    # Set where the entry scores the student's token ids, which needs a shared vocabulary.
    scores_tokens: bool = False


ModelName = Annotated[str, Names("model")]
ScorerName = Annotated[str, Names("model", scores_tokens=True)]
PairName = Annotated[str, Names("pair", scores_tokens=True)]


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
        return given

    def references(self, prefix: str = "") -> Iterator[Reference]:
        """Every entry that these settings name, at any depth."""
        for field, info in type(self).model_fields.items():
            value = getattr(self, field)
            target = next((mark for mark in info.metadata if isinstance(mark, Names)), None)
            if target and value is not None:
                yield Reference(prefix + field, value, target)
            elif isinstance(value, Settings):
                yield from value.references(f"{prefix}{field}.")
            elif isinstance(value, tuple):
                for index, item in enumerate(value):
                    if isinstance(item, Settings):
                        yield from item.references(f"{prefix}{field}.{index}.")


def require_one_of(settings: Settings, *fields: str) -> None:
    if sum(getattr(settings, field) is not None for field in fields) != 1:
        raise ValueError(f"set exactly one of: {', '.join(fields)}")
