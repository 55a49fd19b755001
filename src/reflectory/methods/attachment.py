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
    usual_host: ClassVar[dict[str, Any]] = {"name": "grpo"}
    needs: ClassVar[tuple[Hook, ...]] = ()
    removes: ClassVar[tuple[Hook, ...]] = ()  # what a further attachment can no longer have

    host: AnyMethod
    """The method that it changes. Without one, the usual host's keys may stand beside its own."""

    @abstractmethod
    def attach(self, host: Objective, setup: Setup) -> Objective: ...

    def problems(self, setup: Setup) -> Sequence[Problem]:
        """Those that the host is given."""
        return setup.problems

    @model_validator(mode="before")
    @classmethod
    def _gather_usual_host(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "host" in given:
            return given
        theirs = find_method(cls.usual_host["name"]).model_fields.keys() - cls.model_fields.keys()
        host = cls.usual_host | {key: value for key, value in given.items() if key in theirs}
        return {key: value for key, value in given.items() if key not in theirs} | {"host": host}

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

    def objective(self, setup: Setup) -> Objective:
        return self._around(self.host.objective, setup)

    def phases(self, training: Training) -> list[Phase]:
        *earlier, last = self.host.phases(training)
        return [*earlier, replace(last, method=self.name, build=partial(self._around, last.build))]

    def following(self, previous: Method | None) -> Self:
        return self.model_copy(update={"host": self.host.following(previous)})

    def context_banks(self, resources: Resources) -> list[ContextBank]:
        return self.host.context_banks(resources)

    def _around(self, build: Callable[[Setup], Objective], setup: Setup) -> Objective:
        given = self.problems(setup)
        withheld = {problem.id for problem in setup.problems} - {problem.id for problem in given}
        host = build(replace(setup, problems=given, left_out=setup.left_out | withheld))
        return self.attach(host, setup)
