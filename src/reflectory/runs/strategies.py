"""The strategy that a call of `evaluate` gives."""

from collections.abc import Sequence

from reflectory.endpoints import Endpoint
from reflectory.engine.generation.generator import Generator
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.methods.strategy import AnyStrategy, Preparation, StoredStrategy, Strategy
from reflectory.runs.arguments import MethodLike, built
from reflectory.runs.grading import Grading
from reflectory.runs.models import folders_named_by
from reflectory.runs.problems import Problems
from reflectory.settings import parse
from reflectory.tasks.problems import Problem


class GivenStrategy:
    def __init__(
        self,
        given: MethodLike | None,
        training: Problems | None,
        grading: Grading,
        tested: Sequence[Problem],
    ) -> None:
        own: Strategy | None = parse(AnyStrategy, built(given), "", "`strategy`") if given else None
        if training is None and own and own.needs_training_problems:
            raise ReflectoryError(f"{own.name} needs training problems. Give `strategy_from`.")
        if training is not None and not own:
            raise ReflectoryError("`strategy_from` needs a `strategy`.")
        ids = {problem.id for problem in tested}
        read = [] if training is None else grading.read(training, "strategy_from")
        self.strategy, self.problems = own, [p for p in read if p.id not in ids]
        if read and not self.problems:
            raise ReflectoryError("`strategy_from` holds only test problems. Give it others.")
        self.folders = folders_named_by(own) if own else {}

    def prepared(
        self, model: Generator | Endpoint, resources: Resources, seed: int
    ) -> StoredStrategy | None:
        given = Preparation(self.problems, resources, model, seed)
        return StoredStrategy(self.strategy.prepared(given)) if self.strategy else None
