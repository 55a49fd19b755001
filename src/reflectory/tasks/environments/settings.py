"""How params name an environment."""

import inspect
import re
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from reflectory.errors import suggest
from reflectory.settings import Settings, require_one_of
from reflectory.tasks.environments.calculator import calculator
from reflectory.tasks.environments.crafting import Crafting, CraftingEnv
from reflectory.tasks.environments.image_bank import ImageBank
from reflectory.tasks.environments.interface import Env
from reflectory.tasks.environments.journey import Journey, JourneyEnv
from reflectory.tasks.environments.python import python_tool
from reflectory.tasks.environments.quiz import Quiz, QuizEnv
from reflectory.tasks.environments.reflection_bench import ReflectionBench, ReflectionBenchEnv
from reflectory.tasks.environments.search import Search
from reflectory.tasks.environments.tools import MAX_CALLS, Toolbox
from reflectory.tasks.environments.wrappers import (
    Gymnasium,
    GymnasiumEnv,
    TextWorld,
    TextWorldEnv,
)
from reflectory.tasks.sandbox.running import Sandbox
from reflectory.tasks.worker import load_target

OPTIONS: dict[str, type[Settings]] = {
    "calculator": Settings,
    "crafting": Crafting,
    "gymnasium": Gymnasium,
    "image_bank": Settings,
    "journey": Journey,
    "python": Sandbox,
    "quiz": Quiz,
    "reflection_bench": ReflectionBench,
    "search": Search,
    "textworld": TextWorld,
}
BUILT_IN_TOOLS = ("calculator", "python", "search")
POSING = ("crafting", "gymnasium", "journey", "reflection_bench", "textworld")  # their own problems
MAX_TURNS, MAX_EPISODE_TOKENS = 10, 2048
USUAL_TURN_TOKENS = 256  # the longest turn that those tokens are meant for
TOKENS_PER_TRIAL = 64  # a short reply, its outcome, the next cue and the chat's markup


def _spelt_out(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


def _require_known(name: str, built_in: Collection[str]) -> None:
    if name not in built_in and not re.fullmatch(r".+\.py:\w+", name):
        advice = suggest(name, built_in)
        raise ValueError(f"'{name}' is neither built in nor FILE.py:NAME. {advice}")


class Tool(Settings):
    """One of an environment's `tools`. You may give only its name."""

    name: str
    """`calculator`, `python`, `search`, or `FILE.py:NAME` of a function of your own."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings of a built-in tool."""

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.name in OPTIONS.keys() - BUILT_IN_TOOLS:
            raise ValueError(f"{self.name} is a whole environment, and no tool")
        _require_known(self.name, BUILT_IN_TOOLS)
        if self.own_settings is None and self.options:
            raise ValueError("a function that is used as a tool takes no `options`")
        return self

    @cached_property
    def own_settings(self) -> Settings | None:
        return OPTIONS[self.name].model_validate(self.options) if self.name in OPTIONS else None

    def function(self, seconds: float) -> Callable[..., Any]:
        match self.own_settings:
            case Search() as search:
                return search.tool()
            case Sandbox() as sandbox:
                return python_tool(sandbox, seconds)
            case Settings():
                return calculator
        if inspect.isclass(named := load_target(self.name)):
            raise TypeError(f"{self.name} is a class, and a tool must be a function")
        return named


AnyTool = Annotated[Tool, BeforeValidator(_spelt_out, json_schema_input_type=str | Tool)]


class Environment(Settings):
    """An environment, which turns problems into multi-turn episodes. Set `name` or `tools`, or give
    only a name in place of this block."""

    name: str | None = None
    """The name of a built-in environment or tool, or `FILE.py:NAME` of your own environment class
    or of a function to offer as a tool."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings of what `name` names, or the keyword arguments of your own class."""
    tools: Annotated[tuple[AnyTool, ...], Field(min_length=1)] | None = None
    """Several tools to offer together, in place of `name`."""
    max_calls: PositiveInt = MAX_CALLS
    """The most calls to tools that are run in one turn. Any further call gets an error."""
    max_turns: PositiveInt = MAX_TURNS
    """The largest number of turns that the model may take in one episode. In `reflection_bench` and
    `journey`, the default is raised to what an episode can need."""
    max_episode_tokens: PositiveInt | None = None
    """The limit on the tokens of an episode's turns and observations together. By default it is
    2,048, and in `reflection_bench` 64 more for each turn. That default grows in proportion to a
    `max_new_tokens` above 256, which limits each single turn."""
    timeout_seconds: PositiveFloat = 10
    """The time limit, in seconds, for one step of an environment that runs your code or another
    library's, or for one call of your own tool or of `python`."""

    @model_validator(mode="before")
    @classmethod
    def _with_room_to_finish(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(options := given.get("options", {}), dict):
            return given
        if given.get("name") == "journey":
            return {"max_turns": max(Journey.model_validate(options).turns, MAX_TURNS)} | given
        if given.get("name") == "reflection_bench":
            return {"max_turns": ReflectionBench.model_validate(options).turns} | given
        return given

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        require_one_of(self, "name", "tools")
        if self.name is None:
            self.refuse_unused("beside `tools`. Give each tool its own", "options")
        else:
            _require_known(self.name, OPTIONS)
        if self.own_settings is not None and not self.may_have_tools:
            why = "whose tools are fixed" if self.name == "journey" else "which has no tools"
            self.refuse_unused(f"in {self.name}, {why}", "max_calls")
        own = self.own_settings
        if isinstance(own, Journey | ReflectionBench) and own.turns > self.max_turns:
            raise ValueError(f"with these options, {self.name} needs `max_turns: {own.turns}`")
        if isinstance(quiz := self.own_settings, Quiz) and quiz.questions > self.max_turns:
            raise ValueError(f"a quiz of {quiz.questions} questions needs as many `max_turns`")
        called = [name.rpartition(":")[2] for name in self.names]
        if twice := [name for name in called if called.count(name) > 1]:
            raise ValueError(f"two tools are named {twice[0]}, so a call could mean either")
        return self

    @cached_property
    def own_settings(self) -> Settings | None:
        kind = OPTIONS.get(self.name or "")
        return kind.model_validate(self.options) if kind else None

    @property
    def names(self) -> list[str]:
        """Its own, or those of its tools."""
        return [tool.name for tool in self.tools] if self.tools else [str(self.name)]

    @property
    def title(self) -> str:
        return " + ".join(self.names)

    @property
    def is_ours(self) -> bool:
        """Ours run in this process. Any other could hang or crash, so it runs in a worker."""
        return set(self.names) <= OPTIONS.keys() - {"gymnasium", "textworld"}

    @property
    def may_have_tools(self) -> bool:
        """For questions that come from elsewhere. A user's own environment has to be asked."""
        return self.own_settings is None or self.name in (*BUILT_IN_TOOLS, "image_bank")

    @property
    def needs_hub(self) -> bool:
        parts = [self.own_settings, *(tool.own_settings for tool in self.tools or ())]
        return any(isinstance(part, Search) and part.hub is not None for part in parts)

    @property
    def stored(self) -> str:
        """These settings as JSON, which is how a problem stores them."""
        if self.name == "reflection_bench":  # a limit that was left out would come back raised
            return self.model_dump_json(exclude={"max_calls"})
        return self.model_dump_json(exclude_defaults=True)

    def token_limit(self, turn_tokens: int) -> int:
        """Of an episode in which one turn may have so many tokens."""
        trials = own.turns if isinstance(own := self.own_settings, ReflectionBench) else 0
        usual = MAX_EPISODE_TOKENS + TOKENS_PER_TRIAL * trials
        return self.max_episode_tokens or max(usual, usual * turn_tokens // USUAL_TURN_TOKENS)

    def make_env(self) -> Env:
        match self.own_settings:
            case Settings() if self.name == "image_bank":
                return ImageBank(self.max_calls)
            case Crafting() as crafting:
                return CraftingEnv(crafting)
            case Gymnasium() as gymnasium:
                return GymnasiumEnv(gymnasium)
            case Journey() as journey:
                return JourneyEnv(journey)
            case Quiz():
                return QuizEnv()
            case ReflectionBench() as games:
                return ReflectionBenchEnv(games)
            case TextWorld():
                return TextWorldEnv()
            case None if self.name and inspect.isclass(named := load_target(self.name)):
                return cast(Env, named(**self.options))
            case None if self.options:
                raise TypeError("a function that is used as a tool takes no `options`")
        tools = self.tools or [Tool(name=str(self.name), options=self.options)]
        functions = (tool.function(self.timeout_seconds) for tool in tools)
        return Toolbox(*functions, max_calls=self.max_calls)


@cache
def environment_of(stored: str) -> Environment:
    return Environment.model_validate_json(stored)


AnyEnvironment = Annotated[
    Environment, BeforeValidator(_spelt_out, json_schema_input_type=str | Environment)
]
