"""HEAL: a curriculum of unaided, hinted and repaired traces (arXiv:2603.10359).

    D_1 = unaided traces, D_2 = D_1 + hinted ones, D_3 = D_2 + repaired ones   `Heal.objective`
    phase k trains on D_k, for a third of the steps                            `Heal.phases`
    loss = mean over the traces' tokens y of -ln p(y)                          `likelihood`

p is the student. The traces are a teacher's right solutions, which are mined and filtered before
training. The student never sees the hints.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

from reflectory.errors import ReflectoryError
from reflectory.methods.base import Hook, Method
from reflectory.mining.repairs import ORIGINS, REPAIRS, CorrectTrace
from reflectory.settings import Names
from reflectory.tables import read_table
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.rollouts import demonstrations
from reflectory.training.settings import Training


class Heal(Method):
    """HEAL imitates a teacher's unaided traces, then adds hinted ones, and then repaired ones."""

    paper: ClassVar[str] = "arXiv:2603.10359"
    offers: ClassVar[frozenset[Hook]] = frozenset()
    plays_episodes: ClassVar[bool] = False

    name: str = "heal"
    repairs: Annotated[str, Names("repairs")]
    """The entry of `mined`, of kind `repairs`, that holds the teacher's traces."""

    @property
    def only_imitates(self) -> bool:
        return True

    def phases(self, training: Training) -> list[Phase]:
        """Each phase takes a third of the steps, and adds one kind of trace."""
        thirds = [(training.steps + place) // 3 for place in range(3)]
        return [
            Phase(self.name, partial(self.objective, kinds=n), training.stretch(steps))
            for n, steps in enumerate(thirds, 1)
            if steps
        ]

    def objective(self, setup: Setup, kinds: int = len(ORIGINS)) -> Objective:
        by_id = {problem.id: problem for problem in setup.problems}
        mined = read_table(setup.resources.folder(self.repairs) / REPAIRS, CorrectTrace)
        if not (usable := [row for row in mined if row.kept and row.problem_id in by_id]):
            raise ReflectoryError(f"'{self.repairs}' kept no trace of this arm's problems.")
        # A teacher that never succeeds unaided has its curriculum start further on.
        kinds = max(kinds, 1 + min(ORIGINS.index(row.origin) for row in usable))
        rows = [row for row in usable if row.origin in ORIGINS[:kinds]]
        solved = [replace(by_id[row.problem_id], solution=row.response) for row in rows]
        return Objective(solved, (likelihood,), source=demonstrations)
