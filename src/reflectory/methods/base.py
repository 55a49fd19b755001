"""What every method is, and how params name one."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, SerializeAsAny

from reflectory.engine.resources import Resources
from reflectory.errors import suggest
from reflectory.settings import Settings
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


METHODS: dict[str, type[Method]] = {}
MethodClass = TypeVar("MethodClass", bound=type[Method])


def register(method: MethodClass) -> MethodClass:
    settings: type[Method] = method
    METHODS[settings.model_fields["name"].default] = settings
    return method


def _by_name(given: Any) -> Any:
    if isinstance(given, Method):
        return given
    settings = {"name": given} if isinstance(given, str) else given
    if not isinstance(settings, dict) or not isinstance(settings.get("name"), str):
        raise ValueError(f"give a method's name, or a map with `name`. {suggest('', METHODS)}")
    if (name := settings["name"]) not in METHODS:
        raise ValueError(f"there is no method '{name}'. {suggest(name, METHODS)}")
    return METHODS[name].model_validate(settings)


AnyMethod = Annotated[SerializeAsAny[Method], BeforeValidator(_by_name)]
