"""How params name an environment."""

import inspect
import re
from functools import cache, cached_property
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from reflectory.errors import suggest
from reflectory.settings import Settings
from reflectory.tasks.environments.calculator import calculator
from reflectory.tasks.environments.crafting import Crafting, CraftingWorld
from reflectory.tasks.environments.interface import Env
from reflectory.tasks.environments.search import Search
from reflectory.tasks.environments.tools import Toolbox
from reflectory.tasks.environments.wrappers import (
    Gymnasium,
    GymnasiumWorld,
    TextWorld,
    TextWorldGame,
)
from reflectory.tasks.worker import load_target

OPTIONS: dict[str, type[Settings]] = {
    "calculator": Settings,
    "crafting": Crafting,
    "gymnasium": Gymnasium,
    "search": Search,
    "textworld": TextWorld,
}


class Environment(Settings):
    """What turns problems into episodes. A name alone will do."""

    name: str
    """A built-in one, or `FILE.py:NAME` of a class or of a function to use as a tool."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Its own settings."""
    max_turns: PositiveInt = 10
    """The most in an episode."""
    max_episode_tokens: PositiveInt = 2048
    """Of all turns and observations together. `max_new_tokens` limits each turn."""
    timeout_seconds: PositiveFloat = 10
    """For one step of an environment that runs your code or another library's."""

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.name not in OPTIONS and not re.fullmatch(r".+\.py:\w+", self.name):
            advice = suggest(self.name, OPTIONS)
            raise ValueError(f"'{self.name}' is neither built in nor FILE.py:NAME. {advice}")
        self.own_settings  # noqa: B018
        return self

    @cached_property
    def own_settings(self) -> Settings | None:
        return OPTIONS[self.name].model_validate(self.options) if self.name in OPTIONS else None

    @property
    def is_ours(self) -> bool:
        """Any other could hang or crash, and so runs in a process that can be killed."""
        return self.name in ("calculator", "crafting", "search")

    @property
    def needs_hub(self) -> bool:
        return isinstance(self.own_settings, Search) and self.own_settings.hub is not None

    @property
    def stored(self) -> str:
        """As a problem carries it."""
        return self.model_dump_json(exclude_defaults=True)

    def new_world(self) -> Env:
        match self.own_settings:
            case Crafting() as crafting:
                return CraftingWorld(crafting)
            case Search() as search:
                return Toolbox(search.tool())
            case Gymnasium() as gymnasium:
                return GymnasiumWorld(gymnasium)
            case TextWorld():
                return TextWorldGame()
            case Settings():
                return Toolbox(calculator)
        if inspect.isclass(named := load_target(self.name)):
            return cast(Env, named(**self.options))
        if self.options:
            raise TypeError("a function that is used as a tool takes no `options`")
        return Toolbox(named)


@cache
def environment_of(stored: str) -> Environment:
    return Environment.model_validate_json(stored)


def _spelt_out(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


AnyEnvironment = Annotated[
    Environment, BeforeValidator(_spelt_out, json_schema_input_type=str | Environment)
]
