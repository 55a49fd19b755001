"""Pilot-Commit: rollouts go to prompts of middling difficulty (github.com/databricks/pilot-commit).

    s    = the share of a prompt's pilot rollouts that are right   `PilotCommit.run_pilots`
    accept the prompt if at_least <= s <= at_most                  `PilotCommit.accepts`
    group = its pilots and the host's rollouts                     `PilotCommit.pilot_then_commit`
    loss = the host's loss on those groups                         `PilotCommit.attach`

A prompt with s = 1 that is not accepted is never tried again. Accepted prompts that do not fit in
the batch wait for up to `max_wait` steps.
"""

from dataclasses import replace
from statistics import fmean
from typing import ClassVar, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, model_validator

from reflectory.engine.trajectory import Trajectory
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Hook
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step, as_if_sampled, rows_by_group
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts
from reflectory.training.settings import UnitInterval

Group = list[Trajectory]
_AS_JSON = TypeAdapter(Group, config=ConfigDict(ser_json_inf_nan="strings", defer_build=True))


class PilotCommit(Attachment):
    """Pilot-Commit tries each prompt a few times, and trains on those of middling difficulty."""

    paper: ClassVar[str] = "github.com/databricks/pilot-commit"
    needs: ClassVar[tuple[Hook, ...]] = (Hook.GROUPS, Hook.GRADES)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.GROUPS, Hook.UNFINISHED)

    name: str = "pilot_commit"
    pilots: int = Field(default=4, ge=2)
    """The number of trial rollouts for each prompt. An accepted prompt also gets the base method's
    `rollouts`."""
    at_least: UnitInterval = 0.125
    """The lowest share of right pilot rollouts at which a prompt is accepted."""
    at_most: UnitInterval = 0.75
    """The highest share of right pilot rollouts at which a prompt is accepted."""
    max_rounds: PositiveInt = 3
    """The most batches of prompts that are tried in one step."""
    max_wait: NonNegativeInt = 4
    """The number of steps for which an accepted prompt is kept if the batch has no room for it."""

    @model_validator(mode="after")
    def _can_accept(self) -> Self:
        if not any(self.accepts(right / self.pilots) for right in range(self.pilots + 1)):
            raise ValueError("no share of right `pilots` lies between `at_least` and `at_most`")
        return self

    def accepts(self, success: float) -> bool:
        return self.at_least <= success <= self.at_most

    def problems(self, setup: Setup) -> list[Problem]:
        return setup.answered_problems(self.name)

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, source=self.pilot_then_commit)

    def pilot_then_commit(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        wanted, now = step.training.prompts_per_step, step.number
        # Each is the step that accepted a group, and the group as JSON.
        waiting = [one for one in step.memory.get("waiting", []) if now - one[0] <= self.max_wait]
        # The weights have changed since these were sampled.
        groups = [as_if_sampled(step, _AS_JSON.validate_json(text)) for _, text in waiting[:wanted]]
        for round_number in range(self.max_rounds):
            if len(groups) < wanted:
                groups += self.run_pilots(step, rollouts, round_number)
        surplus = [[now, _AS_JSON.dump_json(group).decode()] for group in groups[wanted:]]
        step.memory["waiting"] = waiting[wanted:] + surplus

        chosen = dict(enumerate(groups[:wanted]))
        step.log("batch_filled", len(chosen) / wanted)
        more = rollouts.requests_for(
            {n: group[0].request.problem for n, group in chosen.items()}, rollouts.group_size
        )
        piloted = [
            replace(t, request=replace(t.request, group=n)) for n in chosen for t in chosen[n]
        ]
        return [*piloted, *rollouts.generate_and_reward(more, self.max_rounds)]

    def run_pilots(self, step: Step, rollouts: Rollouts, round_number: int) -> list[Group]:
        """Try one batch of prompts, and return the pilots of those that are accepted."""
        solved = step.memory.setdefault("solved", {})
        batch = rollouts.prompt_sampler.choose(step, round_number)
        tried = {n: p for n, p in enumerate(batch, round_number * len(batch)) if p.id not in solved}
        requests = rollouts.requests_for(tried, self.pilots)
        sampled, accepted = rollouts.generate_and_reward(requests, round_number), []
        for rows in rows_by_group(t.request.group for t in sampled):
            group = [sampled[row] for row in rows]
            if self.accepts(success := fmean(t.correct for t in group)):
                accepted.append(group)
            elif success == 1:
                solved[group[0].request.problem.id] = step.number
        return accepted
