"""Self-consistency: a majority vote over sampled replies (arXiv:2203.11171).

    y_1 .. y_n ~ p(. | x)                                      `MajorityVote.solve`
    reply = the first y_i whose answer is the most common one  `winner`

x is the problem and p is the model. No call sees another's reply, so this is what tokens buy at
test time without any reflection, and it is the control for every other strategy.
"""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from reflectory.methods.solver import Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.model_calls import VOTE


class MajorityVote(Strategy):
    """Majority vote samples several replies, and gives one that has the most common answer."""

    paper: ClassVar[str] = "arXiv:2203.11171"
    plays_episodes: ClassVar[bool] = True

    name: str = "majority_vote"
    samples: PositiveInt = 8
    """The number of replies that vote. The report also gives the result of each smaller number."""
    temperature: PositiveFloat = 0.7
    """The temperature at which they are sampled, whatever the test's own is."""

    @property
    def most_calls(self) -> int:
        return self.samples

    async def solve(self, solver: Solver) -> None:
        votes = await solver.sample(VOTE, self.samples, self.temperature)
        groups = solver.by_answer(votes)
        for vote in votes:
            solver.keep(winner(groups, vote.place) or votes[0], after=vote)
            if not vote.is_whole:
                solver.discard(vote)


def winner(groups: Sequence[Sequence[Written]], last: int) -> Written | None:
    """Among the votes up to this place. A tie goes to the answer that came first."""
    counted = ([vote for vote in group if vote.place <= last] for group in groups)
    largest = max(counted, key=len, default=[])
    return largest[0] if largest else None
