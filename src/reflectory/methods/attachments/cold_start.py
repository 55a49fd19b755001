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
    """Imitate a teacher's answers first, so that the student starts within its reach."""

    paper: ClassVar[str] = "arXiv:2604.13016"
    usual_host: ClassVar[dict[str, Any]] = {"name": "opd"}

    name: str = "cold_start"
    traces: TracesName
    """The teacher's attempts, whose right ones are imitated."""
    imitation_training: Training = Training(steps=20, learning_rate=1e-5)
    """The training of that first phase."""
    other_prompts: bool = True
    """Give the host only the problems that were not traced."""

    def phases(self, training: Training) -> list[Phase]:
        return Sft(demonstrations=self.traces).phases(self.imitation_training) + super().phases(
            training
        )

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
