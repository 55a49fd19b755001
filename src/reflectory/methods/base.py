"""What every method is, and how params name one."""

import inspect
from abc import abstractmethod
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, SerializeAsAny, model_validator

from reflectory.endpoints import Endpoint
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import Detail
from reflectory.engine.vocabulary import ANY_TOKENIZER
from reflectory.errors import suggest
from reflectory.plugins import load_class
from reflectory.settings import Settings
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import ContextBank
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training


class Hook(Enum):
    """A capability that a method offers to attachments.

    Each value ends the sentence "It needs a host that ...".
    """

    OBJECTIVE = "trains one model with one objective"
    PROMPTS = "takes its prompts from the arm's problems"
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
    """A training method. Its fields are its settings, and `objective` builds its loss."""

    name: str = ""
    """The name of a built-in method, or `FILE.py:CLASS` for a class of your own."""
    paper: ClassVar[str] = ""
    offers: ClassVar[frozenset[Hook]] = BASIC
    plays_episodes: ClassVar[bool] = True
    steers_decoding: ClassVar[bool] = False  # token by token, which no server allows
    has_own_plan: ClassVar[bool] = False  # its objective sets `plan`, so it cannot sample ahead
    can_be_probed: ClassVar[bool] = True  # its objective can be built with no earlier phase
    needs_raw_rewards: ClassVar[bool] = False  # rewards that are centred would not do
    teacher_detail: ClassVar[Detail] = Detail.FULL  # the most that it asks of a model it names

    @model_validator(mode="before")
    @classmethod
    def _is_named_after_its_class(cls, given: Any) -> Any:
        """Otherwise a subclass of `Grpo` would be recorded as grpo."""
        if isinstance(given, dict) and "name" not in inspect.get_annotations(cls):
            return {"name": cls.__name__} | given
        return given

    @model_validator(mode="before")
    @classmethod
    def _has_no_needless_host(cls, given: Any) -> Any:
        if isinstance(given, dict) and "host" in given and "host" not in cls.model_fields:
            raise ValueError(
                f"{given.get('name', cls.__name__)} is a whole objective, so it takes no `host`. "
                "To run one after another, use `phases`"
            )
        return given

    @property
    def hooks(self) -> frozenset[Hook]:
        """The capabilities that it offers to attachments, given these settings."""
        return self.offers

    @property
    def only_imitates(self) -> bool:
        """If so, its default learning rate is that of imitation."""
        return False

    @property
    def takes_served_teachers(self) -> bool:
        """Whether the models that it names may be among the `scorers` of a `backend`."""
        return self.teacher_detail is not Detail.FULL

    @property
    def needs_shared_tokenizer(self) -> str | None:
        """The method or setting for which its teachers need the student's tokenizer, if any."""
        return None if self.teacher_detail is Detail.SAMPLED else f"`{self.name}`"

    @property
    def answers_by(self) -> "Method | None":
        """The strategy that the model is trained for, if any. It is saved with the model."""
        return None

    @property
    def answerer(self) -> str | Endpoint | None:
        """The model that writes the final reply in a test, if that is not the arm's own."""
        return self.answers_by.answerer if self.answers_by else None

    @abstractmethod
    def objective(self, setup: Setup) -> Objective:
        """Build what the training step needs: the problems, the loss terms and the group size."""

    def phases(self, training: Training) -> list[Phase]:
        """Most methods train in one phase. Each phase has its own objective and optimizer."""
        return [Phase(self.name, self.objective, training)]

    def following(self, previous: "Method | None") -> Self:
        """This method as it should run after the method of the arm's previous phase."""
        return self

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        """Private context that the method relies on, so that it can be probed beforehand."""
        return []


class Untrained(Method):
    """A method that trains nothing, and changes how the starting model is used at test time."""

    offers: ClassVar[frozenset[Hook]] = frozenset()
    adds_context: ClassVar[bool] = False

    def objective(self, setup: Setup) -> Objective:
        raise NotImplementedError("an arm of this method has no phases")

    @abstractmethod
    def write_decoding_assets(
        self,
        folder: Path,
        model: LanguageModel,
        problems: list[Problem],
        resources: Resources,
        seed: int = 0,
    ) -> None:
        """Save what evaluation needs in the model's folder."""


def tokenizer_refusal(teacher: str, cause: str) -> str:
    """`cause` is a method's `needs_shared_tokenizer`."""
    return (
        f"'{teacher}' has another tokenizer than the student, which rules out {cause}. "
        f"{ANY_TOKENIZER}"
    )


def method_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*/[a-z]*.py"), key=lambda path: path.stem)


def find_method(name: str) -> type[Method]:
    """Import only the named method, so that editing one leaves the others' results current."""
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
