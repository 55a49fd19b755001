"""What every method is, and how params name one."""

from abc import abstractmethod
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, SerializeAsAny, model_validator

from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.errors import suggest
from reflectory.plugins import load_class
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import ContextBank
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training


class Hook(Enum):
    """Each value ends the sentence "It needs a host that ..."."""

    OBJECTIVE = "trains one model with one objective"
    PROMPTS = "draws its prompts from the arm's problems"
    SNAPSHOT = "keeps no snapshot of its own"
    GROUPS = "samples each prompt's group in the plain way"
    GRADES = "finishes its replies and has them graded"
    UNFINISHED = "can learn from a reply that is not finished"
    TOKEN_REWARDS = "turns a teacher into token rewards, as `opd` with `tokens: sampled` does"
    WRITTEN_REWARDS = (
        "has one teacher's reward for each written token, as `opd` with `tokens: sampled`"
    )
    TEACHER = "distils one teacher on each problem"
    POLICY_GUIDANCE = "lets the policy be shown more than the question"
    TEACHER_GUIDANCE = "lets its teacher be shown more than the question"


BASIC = frozenset({Hook.OBJECTIVE, Hook.PROMPTS, Hook.SNAPSHOT})
REINFORCING = BASIC | {Hook.GROUPS, Hook.GRADES}
DISTILLING = REINFORCING | {Hook.UNFINISHED}
FROM_A_TEACHER = frozenset({Hook.TEACHER, Hook.TEACHER_GUIDANCE})
ON_WRITTEN_TOKENS = frozenset({Hook.TOKEN_REWARDS, Hook.WRITTEN_REWARDS})


class Method(Settings):
    """A method's settings, and the objective that they compose."""

    name: str
    """A built-in method, or `FILE.py:CLASS` for your own."""
    paper: ClassVar[str] = ""
    offers: ClassVar[frozenset[Hook]] = BASIC
    plays_episodes: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _has_no_needless_host(cls, given: Any) -> Any:
        if isinstance(given, dict) and "host" in given and "host" not in cls.model_fields:
            raise ValueError(
                f"{given.get('name')} is a whole objective, so it takes no `host`. To run one "
                "after another, use `phases`"
            )
        return given

    @property
    def hooks(self) -> frozenset[Hook]:
        """Where another method can attach, given these settings."""
        return self.offers

    @abstractmethod
    def objective(self, setup: Setup) -> Objective: ...

    def phases(self, training: Training) -> list[Phase]:
        return [Phase(self.name, self.objective, training)]

    def following(self, previous: "Method | None") -> Self:
        """As it is to run after the arm's previous phase."""
        return self

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        """Private context that the method relies on, so that it can be probed beforehand."""
        return []


class Untrained(Method):
    """A way to use the starting model at test time."""

    offers: ClassVar[frozenset[Hook]] = frozenset()
    adds_context: ClassVar[bool] = False

    def objective(self, setup: Setup) -> Objective:
        raise NotImplementedError("an arm of this method has no phases")

    @abstractmethod
    def write_decoding_assets(
        self, folder: Path, model: LanguageModel, problems: list[Problem], resources: Resources
    ) -> None:
        """Put what evaluation needs beside the model."""


def method_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*/[a-z]*.py"), key=lambda path: path.stem)


def find_method(name: str) -> type[Method]:
    """Imported only when named, so that editing a method leaves other methods' results current."""
    if name.endswith(".py"):
        raise ValueError(f"name the class too, as in {name}:MyMethod")
    if ".py:" in name:
        return load_class(name, Method)  # type: ignore[type-abstract]
    if name not in (names := {path.stem: path.parent.name for path in method_files()}):
        raise ValueError(f"there is no method '{name}'. {suggest(name, names)}")
    module = import_module(f"{__package__}.{names[name]}.{name}")
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return next(c for c in classes if issubclass(c, Method) and c.__module__ == module.__name__)


def all_methods() -> dict[str, type[Method]]:
    return {path.stem: find_method(path.stem) for path in method_files()}


def _by_name(given: Any) -> Any:
    if isinstance(given, Method):
        return given
    settings = {"name": given} if isinstance(given, str) else given
    if not isinstance(settings, dict) or not isinstance(settings.get("name"), str):
        raise ValueError(
            f"give a method's name, or a map with `name`. {suggest('', all_methods())}"
        )
    return find_method(settings["name"]).model_validate(settings)


AnyMethod = Annotated[SerializeAsAny[Method], BeforeValidator(_by_name)]
