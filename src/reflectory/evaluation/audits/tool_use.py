"""Does the answer depend on what a tool returned? After the causal audit of arXiv:2608.06270.

    the result with tools - the result without them                            `ToolUse._levels`
    the result with true observations - the result with other problems'        `play`
    evidence gain = margin(true observation) - margin(another problem's)       `evidence_gains`

A margin is ln p(the right answer) - ln p(the other problem's answer), after the last call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from reflectory.engine.attempts import as_attempt
from reflectory.engine.generation.episode_state import EpisodeState, record_faults
from reflectory.engine.generation.episodes import append_turns, encode_prompts
from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.evaluation.audits.base import (
    AIDED,
    Audit,
    AuditFinding,
    Auditing,
    Difference,
    Subject,
    all_at_once,
    paired,
    require_some,
)
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.scores import groups_of
from reflectory.methods.asking import Ask, LocalWriter, Writer
from reflectory.seeding import derive_seed, random_stream
from reflectory.tasks.environments.turns import answered_calls, as_observation
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.measures import SCORE, measure_of
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import fill, with_placeholders
from reflectory.training.batch import Step, logprobs_under
from reflectory.training.settings import Training

NO_GAIN = 0.1  # nats
NATS = replace(SCORE, unit="nats")
Shown = Callable[[Problem, str, str], str]  # from an action and its observation, what is shown


class ToolUse(Audit):
    """Each model answers with its tools, without them, and with other problems' results."""

    kind: Literal["tool_use"]
    """The kind of audit."""
    benchmark: str | None = None
    """The benchmark whose problems are asked. By default, they come from all that have tools."""
    problems: int = Field(default=100, ge=2)
    """The most problems that are asked."""
    answer_wording: Annotated[str, with_placeholders("answer")] = "The answer is {answer}."
    """The reply whose probability is measured after the last call. It must contain `{answer}`."""

    def run(self, given: Auditing) -> list[AuditFinding]:
        tested = given.test_problems(self.benchmark)
        problems = [p for p in tested if p.environment and p.tools and p.answer][: self.problems]
        problems.sort(key=lambda problem: problem.id)
        require_some(problems, 2, "test problems with tools and an answer")
        return all_at_once(
            [row for one in given.subjects for row in self._levels(given, one, problems)]
        )

    def _levels(
        self, given: Auditing, subject: Subject, problems: list[Problem]
    ) -> Iterator[Difference | AuditFinding]:
        name, true, gains = subject.name, [], list[tuple[Swap, float | None]]()
        if given.has_aids(subject.runs[0]):
            yield AuditFinding(name, "Its use of tools", AIDED)
            return
        once = given.evaluation.model_copy(update={"samples": 1})
        others = defaultdict[str, list[list[Attempt]]](list)
        rewards = {leaf.name for problem in problems for leaf in grader_of(problem).leaves()}
        for run in subject.runs:
            generator = given.generator(subject, run)
            write = LocalWriter(generator)
            true.append(play(write, problems, once))
            if "environment" not in rewards:  # which has no score for a reply outside an episode
                bare = [replace(problem, environment="", tools="") for problem in problems]
                others["no tools"].append(once.attempts(generator, bare))
            results = OtherResults(problems, true[-1])
            others["other problems' results"].append(play(write, problems, once, results.shown))
            swaps = [*filter(None, map(results.at_last_call, problems, true[-1]))]
            found = evidence_gains(generator.model, swaps, self.answer_wording)
            gains += zip(swaps, found, strict=True)
            del generator, write  # to make room for the next
        for title, runs in others.items():
            yield _lead(name, f"True results minus {title}", true, runs)
        yield _evidence(name, gains)


def _lead(name: str, title: str, *sides: list[list[Attempt]]) -> Difference | AuditFinding:
    """Each side has each run's attempts, in order of the problems' ids."""
    measure = measure_of(first := sides[0][0])
    # [sides, runs, problems], with NaN for a reply that was not graded
    values = np.array([[[*map(measure.of, run)] for run in side] for side in sides], dtype=float)
    if (graded := ~np.isnan(values).any((0, 1))).sum() < 2:
        return AuditFinding(name, title, "Not audited: too few replies could be graded.")
    ours, theirs = kept = values[..., graded]
    span = 1 if measure.is_share else float(np.ptp(kept))
    estimate = paired(ours, theirs, span, np.array(groups_of(first))[graded])
    left_out = f"{(~graded).sum()} problems are left out, because a reply was not graded."
    return Difference(name, title, estimate, measure, "" if graded.all() else left_out)


def play(
    write: Writer, problems: Sequence[Problem], test: Evaluation, shown: Shown | None = None
) -> list[Attempt]:
    """An episode of each. The tools get the model's real calls, whatever it is then shown."""
    states = [EpisodeState(Trajectory(Request(problem)), turn_tokens=0) for problem in problems]
    going, last = [*range(len(states))], dict[int, str]()
    with ExitStack() as sessions:
        for state in states:
            sessions.enter_context(closing(state.session))
        while going:
            asks = [Ask(problems[row], dialogue=tuple(states[row].dialogue)) for row in going]
            seed = derive_seed(test.seed, len(states[going[0]].dialogue))
            turns, going = zip(going, write(asks, test, seed, None), strict=True), []
            for row, made in turns:
                state, last[row] = states[row], made.text
                if made.ending is not Ending.STOPPED:
                    state.ending = made.ending
                elif (observation := state.act(made.text)) is not None:
                    if shown:
                        state.dialogue[-1] = shown(state.problem, made.text, observation)
                    going.append(row)
    record_faults(states)
    ended = [state.end(replace(state.start, text=last[row])) for row, state in enumerate(states)]
    return [*map(as_attempt, assign_rewards(ended))]


@dataclass(frozen=True)
class Swap:
    """An episode up to its last call's observation, and what could have stood there."""

    problem: Problem
    dialogue: tuple[str, ...]
    replacement: str
    rival: str  # the answer to the problem that the replacement came from


class OtherResults:
    """What each tool returned in a model's own episodes. Errors are no evidence, so they stay."""

    def __init__(self, problems: Sequence[Problem], episodes: Sequence[Attempt]) -> None:
        self._results = defaultdict[str, list[tuple[Problem, str]]](list)
        for problem, episode in zip(problems, episodes, strict=True):
            for turn in zip(episode.dialogue[::2], episode.dialogue[1::2], strict=True):
                for call, result in answered_calls(*turn, problem.tools):
                    self._results[call.name] += [(problem, result)] * _is_evidence(result)

    def shown(self, problem: Problem, action: str, observation: str) -> str:
        return self._swapped(problem, action, observation)[0]

    def at_last_call(self, problem: Problem, episode: Attempt) -> Swap | None:
        for end in range(len(episode.dialogue), 0, -2):
            replacement, donor = self._swapped(problem, *episode.dialogue[end - 2 : end])
            if donor:
                return Swap(problem, episode.dialogue[:end], replacement, str(donor.answer))
        return None

    def _swapped(self, problem: Problem, action: str, seen: str) -> tuple[str, Problem | None]:
        """With the problem that the last of the replaced results came from."""
        random, results, donor = random_stream("swap", problem.id, action), list[str](), None
        for call, result in answered_calls(action, seen, problem.tools):
            others = [
                (other, text)
                for other, text in self._results[call.name]
                if other.answer != problem.answer and text != result
            ]
            if others and _is_evidence(result):
                donor, result = others[random.integers(len(others))]
            results.append(result)
        return as_observation(results) if donor else seen, donor


def _is_evidence(result: str) -> bool:
    return bool(result) and not result.startswith("Error: ")


def evidence_gains(model: LanguageModel, swaps: Sequence[Swap], wording: str) -> list[float | None]:
    """None for an episode that the replacement would make too long for the model."""

    def ended(swap: Swap, observation: str, answer: str) -> Trajectory:
        [start] = encode_prompts(model, [Request(swap.problem)], reserved=0)
        seen = append_turns(start, model.chat, [*swap.dialogue[:-1], observation], Author.HISTORY)
        return append_turns(seen, model.chat, [fill(wording, answer=answer)], Author.DEMONSTRATION)

    step, gains = Step(0, 0, model, Training(steps=1)), list[float | None]()
    for swap in swaps:
        answers = str(swap.problem.answer), swap.rival
        # In a fixed order, so that to exchange the two observations negates the gain exactly.
        seen = sorted({swap.dialogue[-1], swap.replacement})
        written = [ended(swap, observation, answer) for observation in seen for answer in answers]
        if max(len(one.tokens) for one in written) > model.max_length:
            gains.append(None)
            continue
        lengths = [len(one.trained_positions) for one in written]
        sums = [
            float(own.sum()) for own in logprobs_under(View(model), step, written).split(lengths)
        ]
        margins = {text: sums[2 * n] - sums[2 * n + 1] for n, text in enumerate(seen)}
        gains.append(margins[swap.dialogue[-1]] - margins[swap.replacement])
    return gains


def _evidence(name: str, gains: Sequence[tuple[Swap, float | None]]) -> Difference | AuditFinding:
    title, by_problem = "The last result's evidence for the right answer", defaultdict(list)
    for swap, gain in gains:
        if gain is not None:
            by_problem[swap.problem.id].append(gain)
    if len(means := [*map(fmean, by_problem.values())]) < 2:
        return AuditFinding(
            name, title, "Not audited: fewer than two episodes got a tool's result."
        )
    idle = fmean(gain < NO_GAIN for own in by_problem.values() for gain in own)
    span = max(float(np.abs(means).max()), NO_GAIN)
    estimate = paired(means, 0, span)
    remark = f"On {len(means)} problems. {idle:.0%} of these calls gained under {NO_GAIN} nats."
    return Difference(name, title, estimate, NATS, remark)
