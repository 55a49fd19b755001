from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor

from reflectory.engine.thoughts import Thoughts
from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.methods.grpo import Grpo
from reflectory.methods.hooks import BASIC, Hook
from reflectory.tasks.grading.candidates import answer_in
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.training.advantages import Advantage
from reflectory.training.aggregation import AggregationName
from reflectory.training.batch import Batch
from reflectory.training.objective import Setup


class Barl(Grpo):
    """Value each step under every answer that still seems possible, not only the right one."""

    paper: ClassVar[str] = "arXiv:2505.20561"
    offers: ClassVar[frozenset[Hook]] = BASIC
    plays_episodes: ClassVar[bool] = False

    name: str = "barl"
    rollouts: int = Field(default=5, ge=2)
    aggregation: AggregationName = "fixed_length"
    beta: NonNegativeFloat = 1.0
    """How fast an answer loses weight where its progress differs from the right one's."""
    thoughts: Thoughts = Field(default_factory=Thoughts)
    """How a reply is split into steps."""

    @model_validator(mode="after")
    def _has_no_baseline(self) -> Self:
        self.refuse_unused("in barl, which has no baseline", "std")
        return self

    def advantage(self, setup: Setup) -> Advantage:
        return OverHypotheses(self.thoughts, self.beta)


def consistency(beliefs: Tensor, beta: float) -> Tensor:
    """[steps + 1, answers], with the right one first -> [steps, answers]."""
    progress = beliefs.diff(dim=0)
    mismatch = (progress - progress[:, :1]).abs()
    return (-beta * (mismatch.cumsum(0) - mismatch)).exp()


def step_values(beliefs: Tensor, is_given: Tensor, beta: float) -> Tensor:
    """[steps]. `is_given` is 1 for the answer that the reply ends on."""
    returns = beliefs[-1] - beliefs[:-1] + is_given
    return (beliefs[:-1] * consistency(beliefs, beta) * returns).sum(-1)


@dataclass(frozen=True)
class OverHypotheses:
    thoughts: Thoughts
    beta: float

    def __call__(self, batch: Batch) -> Tensor:
        policy, given = batch.step.policy, list(map(_answer_of, batch.trajectories))
        values = {}
        for rows in batch.groups:
            group = {row: batch.trajectories[row] for row in rows}
            gold = group[rows[0]].request.problem.answer or ""
            answers = [*dict.fromkeys([gold, *filter(None, (given[row] for row in rows))])]
            steps = {row: self.thoughts.steps(policy.chat, t.reply) for row, t in group.items()}
            asked = [
                (trajectory, end, answer)
                for row, trajectory in group.items()
                for end in (0, *(step.stop for step in steps[row]))
                for answer in answers
            ]
            beliefs = self.thoughts.answer_logprobs(policy, asked).exp().view(-1, len(answers))
            for row, own in zip(
                rows, beliefs.split([len(steps[r]) + 1 for r in rows]), strict=True
            ):
                is_given = own.new_tensor([answer == given[row] for answer in answers])
                lengths = batch.rows.new_tensor([step.stop - step.start for step in steps[row]])
                values[row] = step_values(own, is_given, self.beta).repeat_interleave(lengths)
            batch.step.log("hypotheses", len(answers))
        return torch.cat([values[row] for row in sorted(values)])


def _answer_of(trajectory: Trajectory) -> str | None:
    """A right one is spelt as the reference is."""
    if trajectory.reward == 1:
        return trajectory.request.problem.answer
    found = answer_in(visible_reply(trajectory.text)) if trajectory.ending is Ending.STOPPED else ""
    return found if found and found != trajectory.request.problem.answer else None
