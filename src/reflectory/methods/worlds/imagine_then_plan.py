"""Imagine-then-Plan: learning how far to look ahead, and what to do then (arXiv:2601.08955).

    stage 1: fine-tune on transitions and on an expert's episodes        `ImagineThenPlan.lessons`
    k* = argmax_k ln p(expert's action | k imagined turns) - price * k   `best_depth`
    stage 2: imitate k*, and the action in view of k* imagined turns     `ImagineThenPlan.labelled`
    stage 3: GRPO on both, for R = grade - cost * the sum of its k       `ImagineThenPlan.episodes`

k is the number of turns that are imagined before an action, p is the policy after stage 1, and R
is an episode's reward.
"""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from reflectory.engine.rewards import assign_rewards
from reflectory.engine.spending import spend_steps
from reflectory.engine.trajectory import Trajectory
from reflectory.methods.asking import LocalWriter
from reflectory.methods.baselines.sft import DemonstrationsName, imitating, solved_problems
from reflectory.methods.depth_labels import with_best_depths
from reflectory.methods.simulated import LearnsWorld
from reflectory.methods.solver import Solver, Written
from reflectory.methods.solving import trajectories_of
from reflectory.methods.strategies.lookahead import Lookahead, LookingAhead
from reflectory.methods.world_model import Case, WorldModel
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, Step, rows_by_group
from reflectory.training.losses.advantages import outcome_reward, standardised
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.rollouts import Rollouts
from reflectory.training.settings import Training


class ImagineThenPlan(LookingAhead, LearnsWorld):
    """Imagine-then-Plan trains an agent to choose how far to look ahead, and to act on it."""

    paper: ClassVar[str] = "arXiv:2601.08955"
    needs_raw_rewards: ClassVar[bool] = True

    name: str = "imagine_then_plan"
    demonstrations: DemonstrationsName = None
    """The entry of `traces` with the expert's episodes. By default, the problems' own are used."""
    imitation_training: Training = Training(steps=20, learning_rate=1e-5)
    """The training settings of stage 2."""
    price: NonNegativeFloat = 0.2
    """What an imagined turn must add to the log-probability of the expert's action, in a label."""
    cost: NonNegativeFloat = 0.02
    """What each imagined turn takes from an episode's reward, in stage 3."""

    @property
    def answers_by(self) -> Lookahead:
        return Lookahead(**self.model_dump(include={*LookingAhead.model_fields}))

    def phases(self, training: Training) -> list[Phase]:
        second = Phase("sft", self.labelled, self.imitation_training)
        return [self.world_phase(), second, *super().phases(training)]

    def lessons(self, setup: Setup) -> list[Problem]:
        return super().lessons(setup) + solved_problems(setup, self.demonstrations)

    def labelled(self, setup: Setup) -> Objective:
        """The phase's first weights write the labels. Transitions are rehearsed beside them."""
        expert = solved_problems(setup, self.demonstrations)
        rehearsed = imitating(super().lessons(setup), setup).problems  # those that fit
        label = partial(with_best_depths, self.answers_by, setup.start, self.price, rehearsed)
        return replace(imitating(expert, setup), reviews=(label,))

    def objective(self, setup: Setup) -> Objective:
        return replace(super().objective(setup), source=partial(self.episodes, self.cases(setup)))

    def episodes(self, cases: list[Case], step: Step, rollouts: Rollouts) -> list[Trajectory]:
        """Each choice of a depth and each action is a trajectory, with its episode's advantage."""
        if step.number in (0, step.training.steps - 1):  # RL may wear the world model down
            WorldModel(step.policy, self, self.world_training.sampling).log_checks(step, cases)
        requests, played = rollouts.choose_prompts(), list[list[tuple[int, Written, Written]]]()

        async def play(solver: Solver) -> None:
            played.append(own := [])
            own += await self.answers_by.play(solver)

        asked = [request.problem for request in requests], step.training.sampling, step.seed("play")
        made = trajectories_of(play, LocalWriter(step.generator), *asked)
        graded, trained = assign_rewards([calls[-1] for calls in made]), []
        self.log(step, graded, played)
        for group in rows_by_group(request.group for request in requests):
            if not (rows := [row for row in group if not graded[row].grading_fault]):
                continue
            costs = (self.cost * sum(depth for depth, _, _ in played[row]) for row in rows)
            rewards = [
                outcome_reward(graded[n]) - cost for n, cost in zip(rows, costs, strict=True)
            ]
            for row, advantage in zip(rows, standardised(rewards, self.std), strict=True):
                credit: dict[str, Any] = {"reward": graded[row].reward, "notes": {"A": advantage}}
                for t in (made[row][call.place] for turn in played[row] for call in turn[1:]):
                    request = replace(t.request, group=requests[row].group)
                    trained += [replace(t, request=request, **credit)] * bool(t.trained_positions)
        return trained

    @staticmethod
    def log(
        step: Step, episodes: list[Trajectory], played: list[list[tuple[int, Written, Written]]]
    ) -> None:
        turns = [turn for own in played for turn in own]
        step.log("reward", *(t.reward or 0 for t in episodes if not t.grading_fault))
        step.log("length", *(t.hosted_tokens for t in episodes))
        step.log("turns", *map(len, played))
        step.log("depth", *(depth for depth, _, _ in turns))
        real = sum(not action.truncated for _, _, action in turns)
        spend_steps(real=real, simulated=sum(depth for depth, _, _ in turns))

    def advantage(self, batch: Batch) -> Tensor:
        return batch.spread([float(t.notes["A"]) for t in batch.trajectories])
