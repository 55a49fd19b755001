"""ODE: training on problems whose generator has followed the policy (arXiv:2605.10832).

    stage 1: imitate the solutions of the generated problems            `Ode.phases`
    stage 2: GRPO on those problems                                     `Ode.objective`

The generator's settings are edited beforehand, in view of the policy's attempts, by a mined entry
of the kind "evolved".
"""

from dataclasses import replace
from typing import Annotated, ClassVar

from reflectory.errors import ReflectoryError
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import imitating
from reflectory.mining.new_problems import reserved_in
from reflectory.mining.traces import PROBLEMS
from reflectory.progress import note
from reflectory.settings import Names
from reflectory.tables import read_table
from reflectory.tasks.problems import Problem
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training


class Ode(Grpo):
    """ODE fine-tunes and then runs GRPO on generated problems that were fitted to the model."""

    paper: ClassVar[str] = "arXiv:2605.10832"
    offers: ClassVar[frozenset[Hook]] = REINFORCING - {Hook.PROMPTS}

    name: str = "ode"
    problems: Annotated[str, Names("evolved")]
    """The entry of `mined`, of kind `evolved`, whose problems take the place of the arm's own."""
    imitation_training: Training | None = Training(steps=20, learning_rate=1e-5)
    """The training settings of the first stage. With null, it is left out."""

    def phases(self, training: Training) -> list[Phase]:
        def first(setup: Setup) -> Objective:
            return imitating(self.evolved(setup), setup)

        own = self.imitation_training
        return ([Phase("sft", first, own)] if own else []) + super().phases(training)

    def objective(self, setup: Setup) -> Objective:
        return super().objective(replace(setup, problems=self.evolved(setup)))

    def evolved(self, setup: Setup) -> list[Problem]:
        """From Python, they were mined before the validation problems were known."""
        stored = read_table(setup.resources.folder(self.problems) / PROBLEMS, Problem)
        reserved = reserved_in(setup.resources)
        reserved.expect_problems(stored)
        if not (kept := [problem for problem in stored if not reserved.objection_to(problem)]):
            raise ReflectoryError(f"Every problem of '{self.problems}' is a validation problem.")
        if copies := len(stored) - len(kept):
            note(f"{copies:,} evolved problems are copies of validation ones, and are left out.")
        return kept
