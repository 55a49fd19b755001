"""WebSeer: a wrong answer is returned, and the episode goes on (arXiv:2510.18798).

    tell the policy that its answer is wrong, and let it go on    `Webseer.told_so`
    R    = best score * discount^(submissions - 1)                `Webseer.resubmitting`
    loss = DAPO's, with its length penalty taken from R           `Dapo.reward`

A submission is a final answer that the source's grader checks. The feedback comes from the
reference, so a test allows only one.
"""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field, PositiveInt

from reflectory.engine.generation.episodes import run_episodes
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.methods.baselines.dapo import Dapo
from reflectory.seeding import derive_seed
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.prompts import fill
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import generate_with_policy
from reflectory.training.settings import UnitInterval

FEEDBACK = "That answer is not right. It scored {score}. Think about why, and answer again."


class Webseer(Dapo):
    """WebSeer lets the policy answer again after a wrong answer, for a smaller reward."""

    paper: ClassVar[str] = "arXiv:2510.18798"
    needs_raw_rewards: ClassVar[bool] = True

    name: str = "webseer"
    rollouts: int = Field(default=6, ge=2)
    submissions: PositiveInt = 3
    """The most answers that one training episode may give."""
    discount: UnitInterval = 0.8
    """What the reward is multiplied by for each answer after the first."""
    feedback: str = Field(default=FEEDBACK, pattern=r"\S")
    """What the policy is told after a wrong answer. It may contain `{score}`."""

    def objective(self, setup: Setup) -> Objective:
        return replace(super().objective(setup), generate=self.resubmitting)

    def resubmitting(self, step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
        """Each keeps its first answer's grade as its `reward`, as a test would give it."""
        histories: list[list[Trajectory]] = [[] for _ in requests]  # each submission, graded
        made = dict(enumerate(generate_with_policy(step, requests, seed)))
        for number in range(1, self.submissions + 1):
            starts = {}
            for (row, ungraded), graded in zip(
                made.items(), assign_rewards([*made.values()]), strict=True
            ):
                histories[row].append(graded)
                # An environment that gave a reward has ended the episode for good.
                if ungraded.reward is None and (start := self.told_so(step, ungraded, graded)):
                    starts[row] = start
            if not starts or number == self.submissions:
                break
            again = run_episodes(
                step.generator,
                [*starts.values()],
                step.training.sampling,
                derive_seed(seed, number),
            )
            made = dict(zip(starts, map(_with_last_turn, again), strict=True))
        return [self._credited(step, history) for history in histories]

    def told_so(self, step: Step, reply: Trajectory, graded: Trajectory) -> Trajectory | None:
        """The start of another try, unless none is needed or there is no room for one."""
        if _is_accepted(graded) or graded.grading_fault or reply.ending is not Ending.STOPPED:
            return None
        said, turns = fill(self.feedback, score=f"{graded.reward:g}"), reply.turns[-1] + 1
        start = reply.extended(
            step.policy.chat.observation(said), Author.ENVIRONMENT, turn=turns - 1
        )
        room, turn_tokens = step.generator.max_length, step.training.max_new_tokens
        if stored := reply.request.problem.environment:
            limits = environment_of(stored)
            room = min(room, reply.prompt_length + limits.token_limit(turn_tokens))
            room *= turns < limits.max_turns
        if len(start.tokens) + turn_tokens > room:
            return None
        return replace(start, dialogue=(*(reply.dialogue[:-1] or [reply.text]), said))

    def _credited(self, step: Step, history: list[Trajectory]) -> Trajectory:
        first, last = history[0], history[-1]
        if last.grading_fault:
            return last
        best, factor = max(t.reward or 0 for t in history), self.discount ** (len(history) - 1)
        step.log("submissions", len(history))
        step.log("shaping/discounted", shaped := min(best * factor, best))
        whole = replace(last, reward=first.reward, verdict=first.correct, shaped_reward=shaped)
        return replace(whole, reward_parts=first.reward_parts)


def _is_accepted(graded: Trajectory) -> bool:
    """A long answer hardly ever has every word of its reference."""
    is_overlap = grader_of(graded.request.problem).name in ("f1", "token_f1")
    return graded.correct or (is_overlap and (graded.reward or 0) > 0.9)


def _with_last_turn(again: Trajectory) -> Trajectory:
    """Only an environment records its own turns."""
    is_played = again.request.problem.environment
    return again if is_played else replace(again, dialogue=(*again.dialogue, again.text, ""))
