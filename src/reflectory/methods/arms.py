"""How a recipe says what to train: as a teacher, or as a student's arm."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from reflectory.endpoints import Endpoint
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.methods.base import AnyMethod, Method, Untrained
from reflectory.mining.golden_negatives import read_negatives
from reflectory.mining.pass_rates import kept_problems
from reflectory.settings import Domains, ModelName, Names, Settings
from reflectory.tasks.problems import Problem, of_domains
from reflectory.training.objective import Phase
from reflectory.training.schedule import plan_phases
from reflectory.training.settings import Compute, Training, Validation, with_default_rate

TYPICAL_PROBLEMS = 1000  # stands for an epoch where the problems have not been read


def _at_its_rate(training: Training, method: Method | None, arm: ValidationInfo) -> Training:
    imitates = method is not None and method.only_imitates
    return with_default_rate(training, imitates, arm.data.get("adapter") is not None)


class PhaseSettings(Settings):
    """One of an arm's `phases`. Each has a fresh optimizer."""

    method: AnyMethod
    """The phase's method: its name, or a map with `name` and the method's own keys."""
    training: Training
    """The phase's length, batch size, learning rate and other optimizer settings."""

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if isinstance(self.method, Untrained):
            raise ValueError(f"{self.method.name} trains nothing, so it cannot be a phase")
        for _, block in self.method.blocks() if self.training.normalise_rewards else ():
            if isinstance(block, Method) and block.needs_raw_rewards:
                raise ValueError(f"{block.name} needs raw rewards, so drop `normalise_rewards`")
        return self


class Arm(Settings):
    """What students and trained teachers have in common."""

    start: ModelName
    """The entry of `models` to start from. A student may also start from a teacher."""
    method: AnyMethod | None = None
    """The training method: its name, or a map with `name` and the method's own keys."""
    # Before `training` and `phases`, whose default rates depend on it.
    adapter: Adapter | None = None
    """Train a LoRA adapter in place of the whole model."""
    training: Training | None = None
    """The run's length, batch size, learning rate and other optimizer settings."""
    phases: tuple[PhaseSettings, ...] = ()
    """A list of phases that run one after another, each with its own `method` and `training`.
    It takes the place of those two keys."""
    domains: Domains = ()
    """Train and validate only on the problems whose `domain` is one of these."""
    validation: Validation | None = None
    """Evaluate the model on the validation problems during training."""
    compute: Compute = Field(default_factory=Compute)
    """The processes and machines that training runs on. Changing it reruns nothing."""

    @field_validator("training")
    @classmethod
    def _has_a_rate(cls, training: Training | None, arm: ValidationInfo) -> Training | None:
        return training and _at_its_rate(training, arm.data.get("method"), arm)

    @field_validator("phases")
    @classmethod
    def _have_rates(
        cls, phases: tuple[PhaseSettings, ...], arm: ValidationInfo
    ) -> tuple[PhaseSettings, ...]:
        return tuple(
            phase.model_copy(update={"training": _at_its_rate(phase.training, phase.method, arm)})
            for phase in phases
        )

    @model_validator(mode="after")
    def _says_how_to_train(self) -> Self:
        if isinstance(self.method, Untrained):
            if unused := sorted(
                self.model_fields_set - {"start", "method", "pass_rates", "domains"}
            ):
                raise ValueError(f"{self.method.name} trains nothing, so `{unused[0]}` has no use")
            return self
        given = [part is not None for part in (self.method, self.training)]
        if any(given) if self.phases else not all(given):
            raise ValueError("set either both `method` and `training`, or a list of `phases`")
        if self.adapter and self.compute.strategy == "fsdp2":
            raise ValueError("an adapter leaves next to nothing to shard: use `strategy: ddp`")
        if any(p.slots.ends_as_mean_of for p in self.expanded_phases()) and self.adapter:
            raise ValueError("adapters cannot be merged by a mean of their weights: drop `adapter`")
        restarts = any(phase.slots.starts_from for phase in self.expanded_phases())
        if restarts and self.validation and self.validation.keep == "best":
            raise ValueError(
                f"{self.last_method} trains several models in turn, so the best step may belong "
                "to the wrong one: use `keep: last`"
            )
        keeps_steps = any(phase.training.keep_every_steps for phase in self.schedule)
        if self.methods[-1].answers_by and (self.validation or keeps_steps):
            raise ValueError(
                f"the model of {self.last_method} answers by a strategy, which only the finished "
                "model has: drop `validation` and `keep_every_steps`"
            )
        return self

    @property
    def schedule(self) -> tuple[PhaseSettings, ...]:
        if self.method is not None and self.training is not None:
            return (PhaseSettings(method=self.method.following(None), training=self.training),)
        parts: list[PhaseSettings] = []
        for phase in self.phases:
            method = phase.method.following(parts[-1].method if parts else None)
            parts.append(PhaseSettings(method=method, training=phase.training))
        return tuple(parts)

    @property
    def methods(self) -> list[Method]:
        return [p.method for p in self.schedule] or [*filter(None, [self.method])]

    @property
    def single_turn_methods(self) -> list[str]:
        blocks = (block for _, block in self.blocks() if isinstance(block, Method))
        return [method.name for method in blocks if not method.plays_episodes]

    @property
    def last_method(self) -> str:
        return self.methods[-1].name

    @property
    def answerer(self) -> str | Endpoint:
        """What its gain is measured over. A model that only writes hints has to beat its reader."""
        return self.methods[-1].answerer or self.start

    def chosen_from(self, problems: list[Problem], resources: Resources) -> list[Problem]:
        tagged = of_domains(problems, self.domains)
        for name in self.single_turn_methods if any(p.environment for p in tagged) else ():
            raise ReflectoryError(f"{name} is for single answers, and cannot play episodes.")
        return tagged

    def expanded_phases(self, problem_count: int = TYPICAL_PROBLEMS) -> list[Phase]:
        """Give the number of training problems to train on them; a check can do without it."""
        planned = (plan_phases(p.method.phases, p.training, problem_count) for p in self.schedule)
        return [phase for phases in planned for phase in phases]


class Student(Arm):
    """One named way to train a student."""

    repeats: int = Field(default=1, ge=1, le=100)
    """How many times to train for each seed. Each repeat counts as a further seed in the report,
    and one stage trains them all."""
    pass_rates: Annotated[str | None, Names("pass_rates")] = None
    """Train only on the problems that this entry of `mined` kept."""
    negatives: Annotated[str | None, Names("golden_negatives")] = None
    """Train only on the problems that have a golden negative in this entry of `mined`."""

    def chosen_from(self, problems: list[Problem], resources: Resources) -> list[Problem]:
        chosen = super().chosen_from(problems, resources)
        if self.pass_rates:
            chosen = kept_problems(chosen, resources.folder(self.pass_rates))
        if self.negatives:
            failed = read_negatives(resources.folder(self.negatives))
            if not (chosen := [problem for problem in chosen if problem.id in failed]):
                raise ReflectoryError(
                    f"'{self.negatives}' has no golden negative for this arm's problems. See its "
                    "counts.json for why, and trace more problems or samples."
                )
        return chosen


def _number_or_each(given: Any) -> Any:
    """Left to the union, one mistake would be reported as two."""
    if given != "each" and not re.fullmatch(r"-?\d+(\.0)?", str(given)):
        raise ValueError("it must be one whole number, or `each` for each of the recipe's `seeds`")
    return given


class TrainedTeacher(Arm):
    """A teacher that is trained here. Its pair is `start` and the trained model."""

    seed: Annotated[int | Literal["each"], BeforeValidator(_number_or_each)] = 0
    """The random seed of the teacher's one training run. With `each`, it is trained once for each
    of the recipe's `seeds`, and every student learns from the teacher that has its own seed."""

    @model_validator(mode="after")
    def _is_a_whole_model(self) -> Self:
        if self.adapter and not self.adapter.merge:
            raise ValueError("other stages read a teacher, so its adapter must be merged")
        if not self.schedule:
            raise ValueError(f"{self.last_method} trains nothing, so it cannot make a teacher")
        return self


class NamedTeacher(Settings):
    """A pair of two existing models."""

    before: Annotated[str, Names("start")]
    """The entry of `models` that is the model before RL, or the smaller of the two."""
    after: Annotated[str, Names("start")]
    """The entry of `models` that is the model after RL, or the larger of the two."""


def _teacher_of_its_kind(given: Any) -> Any:
    named = isinstance(given, dict) and given.keys() & NamedTeacher.model_fields.keys()
    return (NamedTeacher if named else TrainedTeacher).model_validate(given)


Teacher = Annotated[TrainedTeacher | NamedTeacher, BeforeValidator(_teacher_of_its_kind)]
