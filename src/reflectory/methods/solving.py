"""Running a strategy on many problems at once.

A strategy is written for one problem, as a coroutine that awaits the model's replies. In each
round, what all the problems wait for is generated as one batch.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from reflectory.engine.attempts import as_attempt
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import POLICY, Ending, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.grading.agreement import by_answer
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.grading.words import normalised
from reflectory.tasks.model_calls import ModelCall, stored_calls
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import Context, in_context

# Gives an ungraded reply to each request. It also takes a seed, and a label for its progress.
Writer = Callable[[Sequence[Request], Sampling, int, str | None], list[Trajectory]]

_CLAUSE_END = re.compile(r"[.!?:\n]")


@dataclass(frozen=True)
class Written:
    """What the model wrote in one of a strategy's calls."""

    text: str
    """The reply without any thinking, which is what a later call should be shown."""
    truncated: bool
    """Whether it was cut off."""
    place: int
    """Its place among the calls for this problem."""

    @property
    def is_whole(self) -> bool:
        """Whether it says something, and was not cut off."""
        return bool(self.text) and not self.truncated

    def signals(self, words: str) -> bool:
        """Whether its first or last sentence is just these words, in any letter case."""
        clauses = [own for own in map(normalised, _CLAUSE_END.split(self.text)) if any(own)]
        return normalised(words) in clauses[:1] + clauses[-1:] * (not self.truncated)


@dataclass
class _Round:
    """What one problem waits for."""

    role: str
    messages: Sequence[Context | None]  # None is the problem as it is
    changes: Mapping[str, Any]  # to the sampling

    def __await__(self) -> Generator["_Round", list[Written], list[Written]]:
        return (yield self)


@dataclass
class Solver:
    """What a strategy has for one problem: its question and the model, but no reference or grade.

    Each call continues the problem's own conversation, with a message in the question's place.
    """

    question: str
    """The problem's last user turn."""
    _as_text: bool = False
    _calls: list[ModelCall] = field(default_factory=list)

    async def ask(self, role: str, wording: str = "{question}", **texts: str) -> Written:
        """Call the model once. `texts` and the question fill the wording's placeholders."""
        [written] = await self.ask_each(role, wording, [texts])
        return written

    async def ask_each(
        self,
        role: str,
        wording: str,
        texts: Sequence[Mapping[str, str]],
        temperature: float | None = None,
    ) -> list[Written]:
        """Call the model for each of `texts` at once, so that no call sees another's reply."""
        changes = {} if temperature is None else {"temperature": temperature}
        messages = [self._message(wording, own) for own in texts]
        return await _Round(role, messages, changes) if messages else []

    def keep(self, reply: Written, after: Written | None = None) -> Written:
        """Make this the reply so far, as of the last call or of `after`. The first is the draft."""
        place = after.place if after else -1
        self._calls[place] = replace(self._calls[place], leader=reply.place)
        return reply

    def discard(self, written: Written) -> None:
        """Count a call that the strategy has to do without, such as an unreadable verdict."""
        self._calls[written.place] = replace(self._calls[written.place], unusable=True)

    def keep_if_whole(self, reply: Written) -> bool:
        """Keep it, unless it is empty or was cut off. Then it is discarded."""
        (self.keep if reply.is_whole else self.discard)(reply)
        return reply.is_whole

    def by_answer(self, replies: Sequence[Written]) -> list[list[Written]]:
        """Those that give the same answer, in order of appearance. Each is a whole reply."""
        whole = [reply for reply in replies if reply.is_whole]
        groups = by_answer([reply.text for reply in whole], self.question, self._as_text)
        return [[whole[place] for place in group] for group in groups]

    def _message(self, wording: str, texts: Mapping[str, str]) -> Context | None:
        """If it does not fit the model, the longest of its texts is shortened."""
        if wording == "{question}":
            return None
        shown = {name: text for name, text in texts.items() if f"{{{name}}}" in wording}
        longest = max(shown, key=lambda name: len(shown[name]), default="nothing")
        return in_context(wording, longest, shown.pop(longest, ""), question=self.question, **shown)


Solve = Callable[[Solver], Coroutine[Any, Any, None]]


def solve_all(
    solve: Solve,
    write: Writer,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
) -> list[Attempt]:
    """A graded attempt at each problem, with all of its calls."""
    if any(problem.environment for problem in problems):
        raise ReflectoryError("A strategy is for single answers, and cannot play episodes.")
    solvers = [Solver(p.question, grader_of(p).name in ("exact", "f1")) for p in problems]
    runs, made = [*map(solve, solvers)], [list[Trajectory]() for _ in problems]
    replies: dict[int, list[Written] | None] = dict.fromkeys(range(len(runs)))
    for number in count():
        waiting = {row: asked for row in replies if (asked := _resume(runs[row], replies[row]))}
        if not waiting:
            break
        # The first round has the plain test's seed, so that a draft is the start's own reply.
        own_seed = derive_seed(seed, "round", number) if number else seed
        title = label and f"{label}, round {number + 1}"
        written = _write_round(waiting, write, problems, sampling, own_seed, title)
        replies = {}
        for row, trajectories in written.items():
            replies[row] = [_record(solvers[row], waiting[row].role, t) for t in trajectories]
            made[row] += (replace(t, request=Request(problems[row])) for t in trajectories)
    return _graded([solver._calls for solver in solvers], made)


def _resume(run: Coroutine[Any, Any, None], replies: list[Written] | None) -> _Round | None:
    try:
        asked = run.send(replies)
    except StopIteration:
        return None
    if not isinstance(asked, _Round):
        raise ReflectoryError("A strategy can await only its solver's `ask` and `ask_each`.")
    return asked


def _write_round(
    waiting: Mapping[int, _Round],
    write: Writer,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None,
) -> dict[int, list[Trajectory]]:
    batches = defaultdict(list)  # by how they are sampled
    for row, asked in waiting.items():
        for message in asked.messages:
            request = Request(problems[row], contexts={POLICY: message} if message else {})
            batches[tuple(asked.changes.items())].append((row, request))
    written = defaultdict(list)
    for changes, batch in batches.items():
        rows, requests = zip(*batch, strict=True)
        own = sampling.model_copy(update=dict(changes))
        for row, trajectory in zip(rows, write(requests, own, seed, label), strict=True):
            written[row].append(trajectory)
    return written


def _record(solver: Solver, role: str, made: Trajectory) -> Written:
    truncated, tokens = made.ending is not Ending.STOPPED, len(made.reply) or made.hosted_tokens
    solver._calls.append(ModelCall(role, made.text, truncated, tokens))
    return Written(visible_reply(made.text).strip(), truncated, len(solver._calls) - 1)


def _graded(calls: Sequence[list[ModelCall]], made: Sequence[list[Trajectory]]) -> list[Attempt]:
    """Each distinct text that ever led is graded once, since a judge may charge for it."""
    leaders = [[call.leader for call in own if call.leader is not None] for own in calls]
    if not all(leaders):
        raise ReflectoryError("A strategy must `keep` a reply to every problem.")

    def key(row: int, place: int) -> tuple[int, str, bool]:
        return row, calls[row][place].text, calls[row][place].truncated

    distinct = {key(row, at): made[row][at] for row, own in enumerate(leaders) for at in own}
    grades = dict(zip(distinct, map(as_attempt, assign_rewards([*distinct.values()])), strict=True))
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
