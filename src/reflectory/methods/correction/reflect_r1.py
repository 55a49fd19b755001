"""Reflect-R1: an intuition, a verification and an arbitration, credited apart (arXiv:2606.27922).

    sample the three replies of the strategy                         `Arbitration.solve`
    o    = each one's outcome, in view of those before it            `outcomes`
    R    = 0.5 * o + [it is finished] + 0.5 * [its calls are valid]  `ReflectR1.rewarded`
    loss = GRPO's, with a group for each stage of each problem       `ReflectR1.three_stages`

A right answer has the outcome 1. A wrong one has 0 as an intuition, and -1 as a verification unless
that abstains. As an arbitration it has -1 if an earlier stage was right, and otherwise 0.
"""

from dataclasses import replace
from typing import ClassVar

from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.methods.answers_on_the_way import require_right_or_wrong, with_own_parts
from reflectory.methods.asking import LocalWriter
from reflectory.methods.base import BASIC, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.solving import trajectories_of
from reflectory.methods.strategies.arbitration import Arbitration, ThreeAnswers
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.grading.words import normalised
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts, log_and_drop_faults
from reflectory.training.settings import UnitInterval

STAGES = ("intuition", "verification", "arbitration")


class ReflectR1(ThreeAnswers, Grpo):
    """Reflect-R1 trains a model to answer, to verify independently, and to arbitrate."""

    paper: ClassVar[str] = "arXiv:2606.27922"
    offers: ClassVar[frozenset[Hook]] = BASIC

    name: str = "reflect_r1"
    arbitration_only: UnitInterval = 1 / 3
    """The share of the steps, at the start, in which only the arbitration is trained."""

    @property
    def answers_by(self) -> Arbitration:
        return Arbitration(**self.model_dump(include={*ThreeAnswers.model_fields}))

    def objective(self, setup: Setup) -> Objective:
        grpo = super().objective(setup)
        require_right_or_wrong(grpo.problems, self.name)
        return replace(grpo, source=self.three_stages)

    def three_stages(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        requests, write = rollouts.choose_prompts(), LocalWriter(step.generator)
        asked = [request.problem for request in requests], step.training.sampling
        made = trajectories_of(self.answers_by.solve, write, *asked, step.seed("rollouts"))
        graded = assign_rewards([t for own in made for t in own])
        log_and_drop_faults(step, graded[2::3])
        is_early = step.number < self.arbitration_only * step.training.steps
        trained = []
        for row, request in enumerate(requests):
            own = graded[3 * row : 3 * row + 3]
            if not any(t.grading_fault for t in own):
                for stage, t in [*enumerate(self.rewarded(step, own))][2 * is_early :]:
                    in_group = replace(t.request, group=3 * request.group + stage)
                    # Outside its environment, a verification may have nothing to be checked by.
                    is_blind = (
                        stage == 1 and request.problem.environment and not request.problem.answer
                    )
                    trained += [replace(t, request=in_group)] * bool(
                        t.trained_positions and not is_blind
                    )
        return trained

    def rewarded(self, step: Step, stages: list[Trajectory]) -> list[Trajectory]:
        # With any further word it could be a guess, which would cost nothing if it were wrong.
        abstains = normalised(visible_reply(stages[1].text)) == normalised(self.abstain)
        found, rewarded = outcomes([t.correct for t in stages], abstains), []
        for name, t, outcome in zip(STAGES, stages, found, strict=True):
            step.log(f"right/{name}", t.correct)
            parts = {"outcome": (0.5, outcome), "finished": (1.0, t.ending is Ending.STOPPED)}
            if name == "intuition" and t.request.problem.tools:
                parts["calls"] = 0.5, len(t.trained_turns) > 1 and not t.invalid_turns
            rewarded.append(with_own_parts(step, t, **parts))
        return rewarded


def outcomes(are_right: list[bool], abstains: bool) -> list[float]:
    first, second, third = are_right
    return [int(first), 1 if second else -(not abstains), 1 if third else -(first or second)]
