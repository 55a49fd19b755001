"""Running a strategy on many problems. In each round, all that they wait for is one batch."""

from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from reflectory.engine.attempts import as_attempt
from reflectory.engine.generation.episode_state import record_faults
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.asking import Writer
from reflectory.methods.solver import Round, Solver
from reflectory.seeding import derive_seed
from reflectory.tasks.model_calls import stored_calls
from reflectory.tasks.problems import Attempt, Problem

Run = Coroutine[Any, Any, None]


def solve_all(
    solve: Callable[[Solver], Run],
    write: Writer,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
) -> list[Attempt]:
    """A graded attempt at each problem, with all of its calls."""
    return _graded(_run_all(solve, write, problems, sampling, seed, label))


def trajectories_of(
    solve: Callable[[Solver], Run],
    write: Writer,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
) -> list[list[Trajectory]]:
    """Each problem's calls as they were written, for a method that trains on them."""
    return [solver._made for solver in _run_all(solve, write, problems, sampling, seed, None)]


def _run_all(
    solve: Callable[[Solver], Run],
    write: Writer,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None,
) -> list[Solver]:
    solvers = [*map(Solver, problems)]
    runs = [*map(solve, solvers)]
    replies: Mapping[int, list[Trajectory] | None] = dict.fromkeys(range(len(runs)))
    try:
        for number in count():
            waiting = {row: own for row in replies if (own := _resume(runs[row], replies[row]))}
            if not waiting:
                break
            # The first round has the plain test's seed, so that a draft is the start's own reply.
            own_seed = derive_seed(seed, "round", number) if number else seed
            title = label and f"{label}, round {number + 1}"
            replies = _write_round(waiting, write, sampling, own_seed, title)
    finally:
        for run, solver in zip(runs, solvers, strict=True):
            run.close()
            for episode in solver._episodes:
                episode._state.session.close()
    # All at once, since those that failed end first and would look like a run of faults.
    record_faults([episode._state for solver in solvers for episode in solver._episodes])
    return solvers


def _resume(run: Run, replies: list[Trajectory] | None) -> Round | None:
    try:
        asked = run.send(replies)
    except StopIteration:
        return None
    if not isinstance(asked, Round):
        raise ReflectoryError("A strategy can await only the calls of its solver.")
    return asked


def _write_round(
    waiting: Mapping[int, Round], write: Writer, sampling: Sampling, seed: int, label: str | None
) -> dict[int, list[Trajectory]]:
    batches = defaultdict(list)
    for row, own in waiting.items():
        temperature = sampling.temperature if own.temperature is None else own.temperature
        for ask in own.asks:
            batches[ask.writer or write, temperature, ask.dialogue is None].append((row, ask))
    written = defaultdict(list)
    for (writer, temperature, _), batch in batches.items():
        rows, asks = zip(*batch, strict=True)
        made = writer(asks, sampling.model_copy(update={"temperature": temperature}), seed, label)
        for row, trajectory in zip(rows, made, strict=True):
            written[row].append(trajectory)
    return dict(sorted(written.items()))


def _graded(solvers: Sequence[Solver]) -> list[Attempt]:
    """Each distinct text that ever led is graded once, since a judge may charge for it."""
    calls = [solver._calls for solver in solvers]
    leaders = [[call.leader for call in own if call.leader is not None] for own in calls]
    if not all(leaders):
        raise ReflectoryError("A strategy must `keep` a reply to every problem.")

    def key(row: int, place: int) -> tuple[int, str, bool]:
        return row, calls[row][place].text, calls[row][place].truncated

    made = {
        key(row, at): replace(solver._made[at], request=Request(solver._problem))
        for row, solver in enumerate(solvers)
        for at in leaders[row]
    }
    grades = dict(zip(made, map(as_attempt, assign_rewards([*made.values()])), strict=True))
    attempts = []
    for row, own in enumerate(calls):
        for place in leaders[row]:
            one = grades[key(row, place)]
            verdict: dict[str, Any] = {"correct": one.correct, "score": one.score}
            own[place] = replace(own[place], grading_fault=one.grading_fault, **verdict)
        last = leaders[row][-1]
        final = grades[key(row, last)]
        attempts.append(replace(final, tokens=own[last].tokens, model_calls=stored_calls(own)))
    return attempts
