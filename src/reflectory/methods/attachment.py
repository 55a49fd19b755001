"""A method that changes one part of another method, its host."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import model_validator

from reflectory.engine.loading.resources import Resources
from reflectory.methods.base import AnyMethod, Hook, Method, find_method
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import ContextBank
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training

SAMPLED_OPD = {"name": "opd", "tokens": "sampled"}


class Attachment(Method):
    """A method that modifies the objective of a base method, which is called its host."""

    usual_host: ClassVar[dict[str, Any]] = {"name": "grpo"}
    needs: ClassVar[tuple[Hook, ...]] = ()
    removes: ClassVar[tuple[Hook, ...]] = ()  # the host's hooks that further attachments lose

    host: AnyMethod
    """The base method to modify. If you omit it, the default base method is used, and you can write
    its keys in this block."""

    @abstractmethod
    def attach(self, host: Objective, setup: Setup) -> Objective:
        """Return a changed copy of the host's objective."""

    def problems(self, setup: Setup) -> Sequence[Problem]:
        """The training problems that the host is given."""
        return setup.problems

    @model_validator(mode="before")
    @classmethod
    def _fill_in_default_host(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "host" in given:
            return given
        host_keys = (
            find_method(cls.usual_host["name"]).model_fields.keys() - cls.model_fields.keys()
        )
        host = cls.usual_host | {key: value for key, value in given.items() if key in host_keys}
        return {key: value for key, value in given.items() if key not in host_keys} | {"host": host}

    @model_validator(mode="after")
    def _fits_its_host(self) -> Self:
        self.require(Hook.OBJECTIVE, *self.needs)
        return self

    def require(self, *hooks: Hook) -> None:
        for hook in hooks:
            if hook not in self.host.hooks:
                raise ValueError(
                    f"{self.name} cannot attach to {self.host.name}: it needs a host that "
                    f"{hook.value}"
                )

    @property
    def hooks(self) -> frozenset[Hook]:
        return self.host.hooks - {*self.removes}

    @property
    def answers_by(self) -> Method | None:
        return self.host.answers_by

    @property
    def only_imitates(self) -> bool:
        return self.host.only_imitates

    @property
    def takes_served_teachers(self) -> bool:
        return Hook.TEACHER not in self.needs or super().takes_served_teachers

    @property
    def needs_shared_tokenizer(self) -> str | None:
        return super().needs_shared_tokenizer if Hook.TEACHER in self.needs else None

    def objective(self, setup: Setup) -> Objective:
        return self._attach_to(self.host.objective, setup)

    def phases(self, training: Training) -> list[Phase]:
        *earlier, last = self.host.phases(training)
        return [
            *earlier,
            replace(last, method=self.name, build=partial(self._attach_to, last.build)),
        ]

    def following(self, previous: Method | None) -> Self:
        return self.model_copy(update={"host": self.host.following(previous)})

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        return self.host.context_banks(resources)

    def _attach_to(self, build: Callable[[Setup], Objective], setup: Setup) -> Objective:
        given = self.problems(setup)
        withheld = {problem.id for problem in setup.problems} - {problem.id for problem in given}
        host = build(replace(setup, problems=given, left_out=setup.left_out | withheld))
        return self.attach(host, setup)
