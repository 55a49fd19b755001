"""The sources that turn requests into trajectories."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from reflectory.engine.sampler import roll_out
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.training.batch import Step, rows_by_group

# Round 0 gives the step's requests; later rounds give further ones, in groups of their own.
Draw = Callable[[int], list[Request]]
Source = Callable[[Step, Draw], list[Trajectory]]


def on_policy(step: Step, draw: Draw, round_number: int = 0) -> list[Trajectory]:
    seed = step.seed("rollouts", round_number)
    trajectories = roll_out(step.policy, draw(round_number), step.training.sampling, seed)
    step.log("reward", *(t.reward for t in trajectories if t.reward is not None))
    step.log("length", *(len(t.trained_positions) for t in trajectories))
    step.log("truncated", *(t.ending is Ending.CUT_OFF for t in trajectories))
    step.log("grading_faults", *(t.grading_fault is not None for t in trajectories))
    return trajectories


def demonstrations(step: Step, draw: Draw) -> list[Trajectory]:
    """Each problem's written solution, as if the policy had replied with it."""
    chat, trajectories = step.policy.chat, []
    for request in draw(0):
        solution = request.problem.solution
        assert solution is not None
        reply = chat.reply(solution)
        prompt = chat.prompt(request.problem.question, step.policy.max_length - len(reply))
        written = Trajectory(request).extended(prompt, Author.PROMPT)
        trajectories.append(replace(written.extended(reply, Author.DEMONSTRATION), text=solution))
    return trajectories


@dataclass(frozen=True)
class Either:
    """Take a whole step from `other` with probability `other_share`."""

    usual: Source
    other: Source
    other_share: float

    def __call__(self, step: Step, draw: Draw) -> list[Trajectory]:
        use_other = step.random("source").random() < self.other_share
        return (self.other if use_other else self.usual)(step, draw)


@dataclass(frozen=True)
class UntiedGroups:
    """Discard groups whose rewards are all equal, and sample more until the batch is full."""

    max_rounds: int

    def __call__(self, step: Step, draw: Draw) -> list[Trajectory]:
        wanted = step.training.prompts_per_step
        kept: list[list[Trajectory]] = []
        for round_number in range(self.max_rounds):
            sampled = on_policy(step, draw, round_number)
            for rows in rows_by_group(t.request.group for t in sampled):
                if len({sampled[row].reward for row in rows}) > 1:
                    kept.append([sampled[row] for row in rows])
            if len(kept) >= wanted:
                break
        step.log("batch_filled", min(len(kept) / wanted, 1))
        return [trajectory for group in kept[:wanted] for trajectory in group]
