"""Supervised fine-tuning: next-token prediction on written solutions.

    take the solutions that fit in the model's context   `solved_problems`
    loss = mean over their tokens of -ln p(y)            `likelihood`

p is the policy, and y is a token of a solution or the stop token after it. Prompts and an
environment's observations carry no loss. The method is standard, so it cites no paper.
"""

from typing import Annotated

from reflectory.engine.chat.context_length import demonstrations_that_fit
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Hook, Method
from reflectory.mining.traces import DEMONSTRATIONS
from reflectory.settings import Names
from reflectory.tables import read_table
from reflectory.tasks.problems import Problem
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrations

DemonstrationsName = Annotated[str | None, Names("demonstrations")]


class Sft(Method):
    """Supervised fine-tuning trains the model to write given solutions."""

    name: str = "sft"
    demonstrations: DemonstrationsName = None
    """What to imitate: an entry of `traces`, whose right attempts are used, or mined `skills`. By
    default, the problems' own solutions are used."""

    @property
    def hooks(self) -> frozenset[Hook]:
        return self.offers - {Hook.PROMPTS} if self.demonstrations else self.offers

    def objective(self, setup: Setup) -> Objective:
        return Objective(
            solved_problems(setup, self.demonstrations), (likelihood,), source=demonstrations
        )


def solved_problems(setup: Setup, entry: str | None) -> list[Problem]:
    """The problems with a solution to imitate, from a mined entry or else from the arm's own."""
    if entry is None:
        solved = [problem for problem in setup.problems if problem.solution]
    else:
        stored = read_table(setup.resources.folder(entry) / DEMONSTRATIONS, Problem)
        solved = [problem for problem in stored if problem.id not in setup.left_out]
    if not solved:
        kept_none = f"'{entry}' kept none{' on the problems of this arm' * bool(setup.left_out)}"
        cause = kept_none if entry else "no training problem has a `solution`"
        raise ReflectoryError(f"There are no solutions to imitate: {cause}.")
    policy = setup.policy
    if not (fitting := demonstrations_that_fit(solved, policy.chat, policy.max_length)):
        raise ReflectoryError(
            f"No solution fits in the {policy.max_length:,} tokens of {policy.name}'s context."
        )
    return fitting
