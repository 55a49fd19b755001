"""What every method is, and how params name one."""

from abc import abstractmethod
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, SerializeAsAny

from reflectory.engine.resources import Resources
from reflectory.errors import suggest
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.wording import ContextBank
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training


class Method(Settings):
    """A method's settings, and the objective that they compose."""

    name: str
    paper: ClassVar[str] = ""
    # Who may be shown guidance that an attachment brings; None if it has no such place.
    guided_reader: ClassVar[str | None] = None

    @abstractmethod
    def objective(self, setup: Setup) -> Objective: ...

    def phases(self, training: Training) -> list[Phase]:
        return [Phase(self.name, self.objective, training)]

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        """Private context that the method relies on, so that it can be probed beforehand."""
        return []


class Untrained(Method):
    """A way to use the starting model at test time."""

    def objective(self, setup: Setup) -> Objective:
        raise NotImplementedError("an arm of this method has no phases")

    @abstractmethod
    def equip(self, folder: Path, problems: list[Problem], resources: Resources) -> None:
        """Put what evaluation needs beside the model."""


def method_files() -> list[Path]:
    shared = {"__init__", "arms", "base"}
    return sorted(path for path in Path(__file__).parent.glob("*.py") if path.stem not in shared)


def find_method(name: str) -> type[Method]:
    """Imported only when named, so that editing a method leaves other methods' results current."""
    if name not in (names := [path.stem for path in method_files()]):
        raise ValueError(f"there is no method '{name}'. {suggest(name, names)}")
    module = import_module(f"{__package__}.{name}")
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
