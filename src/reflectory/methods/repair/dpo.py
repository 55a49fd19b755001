"""DPO: direct preference optimisation (arXiv:2305.18290).

    s(y) = sum over the reply's tokens of ln p - ln ref   `of_each_reply`
    m    = s(chosen) - s(rejected)                        `pair_margins`
    loss = mean over pairs of -ln sigmoid(beta * m)       `preference_loss`

p is the policy, and ref is the policy when the phase began.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import PositiveFloat, model_validator
from torch import Tensor
from torch.nn.functional import logsigmoid

from reflectory.engine.chat.context_length import demonstrations_that_fit
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Hook, Method
from reflectory.mining.pairs import Feedback, feedback_by_problem, paired, read_pairs
from reflectory.settings import Names
from reflectory.tasks.problems import Problem, evenly_if_mixed
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.pairs import pair_margins, pair_term
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrated, demonstrations


class Dpo(Method):
    """DPO prefers each pair's chosen reply to its rejected one, relative to the starting model."""

    paper: ClassVar[str] = "arXiv:2305.18290"
    offers: ClassVar[frozenset[Hook]] = frozenset({Hook.OBJECTIVE, Hook.SNAPSHOT})
    plays_episodes: ClassVar[bool] = False

    name: str = "dpo"
    pairs: Annotated[str | None, Names("pairs")] = None
    """The entry of `mined`, of kind `pairs`, `hinted_pairs` or `refined_pairs`, that holds the
    preference pairs."""
    traces: Annotated[str | None, Names("traces")] = None
    """The entry of `traces` to learn from, in place of `pairs`: a file of pairs or of thumbs, or
    graded attempts. Leave both keys out to learn from the training problems' own rows."""
    beta: PositiveFloat = 0.1
    """DPO's beta, which multiplies the difference between the two replies' log-ratios."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.pairs is not None and self.traces is not None:
            raise ValueError("set only one of: pairs, traces")
        return self

    @property
    def reads_own_rows(self) -> bool:
        return self.pairs is None and self.traces is None

    @property
    def source(self) -> str:
        """For messages."""
        return f"'{name}'" if (name := self.pairs or self.traces) else "The training data"

    def feedback(self, setup: Setup) -> list[Feedback]:
        """The good and bad replies to learn from, in pairs or alone."""
        if self.pairs:
            stored = read_pairs(setup.resources.folder(self.pairs))
        elif self.traces:
            traced = feedback_by_problem(setup.resources.folder(self.traces))
            stored = [one for _, own in traced for one in own]
        else:
            return [one for problem in setup.problems for one in _own_feedback(problem)]
        # An imported reply need not be to a training problem. Importing keeps test problems out.
        known = {problem.id: problem for problem in setup.problems}
        kept = (one for one in stored if one.id not in setup.left_out)
        return evenly_if_mixed(
            [Feedback.on(known.get(f.id, f), f.solution, f.rejected) for f in kept]
        )

    def objective(self, setup: Setup) -> Objective:
        return self.against(setup.start, setup)

    def against(self, reference: LanguageModel, setup: Setup) -> Objective:
        """DPO's objective with this reference model."""
        term = partial(preference_term, reference=View(reference), beta=self.beta)
        return Objective(
            self.usable(setup), (term,), source=demonstrations, reviews=(with_rejected,)
        )

    def usable(self, setup: Setup) -> list[Feedback]:
        """The pairs to train on."""
        if not (compared := paired(self.feedback(setup))):
            advice = "Its counts.json says why."
            if not self.pairs:
                advice = "That takes a good and a bad reply to one prompt, which `kto` does not."
            raise ReflectoryError(f"{self.source} has no pair for this arm's problems. {advice}")
        return _that_fit(compared, setup.policy)


def preference_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """[pairs, 2] -> [pairs]"""
    return -logsigmoid(beta * pair_margins(log_ratios))


def preference_term(batch: Batch, reference: View, beta: float) -> Signal:
    return pair_term(batch, reference, beta, partial(preference_loss, beta=beta))


def with_rejected(step: Step, chosen: list[Trajectory]) -> list[Trajectory]:
    """Each chosen reply, followed by the rejected reply of its pair."""
    both = []
    for better in chosen:
        problem = better.request.problem
        assert isinstance(problem, Feedback)
        worse = demonstrated(step, better.request, replace(problem, solution=problem.rejected))
        step.log("length", len(worse.trained_positions))
        both += [replace(better, reward=1), replace(worse, reward=0)]
    return both


def _own_feedback(problem: Problem) -> list[Feedback]:
    if isinstance(problem, Feedback):
        return [problem]
    return [Feedback.on(problem, *replies) for replies in problem.rated_replies]


def _that_fit(pairs: list[Feedback], policy: LanguageModel) -> list[Feedback]:
    """The pairs whose two replies each fit in the model's context."""
    swapped = [replace(pair, solution=pair.rejected) for pair in pairs]
    fits = {*demonstrations_that_fit([*pairs, *swapped], policy.chat, policy.max_length)}
    if not (kept := [p for p, other in zip(pairs, swapped, strict=True) if {p, other} <= fits]):
        raise ReflectoryError(
            f"No pair fits in the {policy.max_length:,} tokens of {policy.name}'s context."
        )
    return kept
