"""The sources that turn requests into trajectories."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from reflectory.engine.episodes import asked_directly, roll_out, scripted
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.tasks.problems import UNFINISHED
from reflectory.training.batch import Step, rows_by_group

# Round 0 gives the step's requests; later rounds give further ones, in groups of their own.
Draw = Callable[[int], list[Request]]
Source = Callable[[Step, Draw], list[Trajectory]]


def on_policy(step: Step, draw: Draw, round_number: int = 0) -> list[Trajectory]:
    seed = step.seed("rollouts", round_number)
    return logged(step, roll_out(step.policy, draw(round_number), step.training.sampling, seed))


def logged(step: Step, trajectories: list[Trajectory]) -> list[Trajectory]:
    step.log("reward", *(t.reward for t in trajectories if t.reward is not None))
    step.log("length", *(len(t.trained_positions) for t in trajectories))
    step.log("truncated", *(t.ending is Ending.CUT_OFF for t in trajectories))
    step.log("grading_faults", *(t.grading_fault is not None for t in trajectories))
    episodes = [t for t in trajectories if t.dialogue]
    step.log("turns", *(len(t.trained_turns) for t in episodes))
    step.log("invalid_actions", *(len(t.invalid_turns) for t in episodes))
    for ending in UNFINISHED:
        step.log(ending, *(t.ending.value == ending for t in episodes))
    return trajectories


def demonstrations(step: Step, draw: Draw) -> list[Trajectory]:
    """Each problem's written solution, as if the policy had replied with it."""
    chat, trajectories = step.policy.chat, []
    for request in draw(0):
        problem = request.problem
        assert problem.solution is not None
        turns = problem.dialogue[:-1] or [problem.solution]
        body = scripted(Trajectory(request), chat, turns, Author.DEMONSTRATION)
        shown = replace(body, text=problem.solution, dialogue=problem.dialogue)
        trajectories.append(asked_directly(step.policy, shown))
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
