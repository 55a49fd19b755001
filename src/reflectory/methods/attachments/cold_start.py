"""The off-policy cold start for on-policy distillation (arXiv:2604.13016).

    phase 1: mean of -ln p(y) over the tokens y of the teacher's right answers  `ColdStart.phases`
    phase 2: the host's loss, on the problems that were not traced              `ColdStart.problems`

p is the student. The first phase brings its likely tokens closer to the teacher's, which the second
needs in order to work.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import Attachment
from reflectory.methods.baselines.sft import Sft
from reflectory.mining.traces import TracesName, read_attempts
from reflectory.tasks.problems import Problem
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.settings import Training


class ColdStart(Attachment):
    """A cold start fine-tunes the student on a teacher's answers before the base method runs."""

    paper: ClassVar[str] = "arXiv:2604.13016"
    usual_host: ClassVar[dict[str, Any]] = {"name": "opd"}

    name: str = "cold_start"
    traces: TracesName
    """The entry of `traces` that holds the teacher's attempts. The right ones are imitated."""
    imitation_training: Training = Training(steps=20, learning_rate=1e-5)
    """The training settings of the first phase, which imitates the teacher."""
    other_prompts: bool = True
    """If true, the base method trains only on the problems that are not in `traces`."""

    def phases(self, training: Training) -> list[Phase]:
        imitation = Sft(demonstrations=self.traces).phases(self.imitation_training)
        return imitation + super().phases(training)

    def problems(self, setup: Setup) -> Sequence[Problem]:
        if not self.other_prompts:
            return setup.problems
        traced = {one.problem_id for one in read_attempts(setup.resources.folder(self.traces))}
        if not (others := [problem for problem in setup.problems if problem.id not in traced]):
            raise ReflectoryError(
                f"'{self.traces}' covers all of this arm's problems, which leaves cold_start's "
                "host none. Trace fewer `problems`, or set `other_prompts: false`."
            )
        return others

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return host
