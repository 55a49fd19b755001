"""Choosing the solved problems that a rival prompt shows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from statistics import median

from reflectory.engine.chat.context_length import demonstrations_that_fit
from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.generation.generator import Generator
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Author, Request
from reflectory.evaluation.benchmarks import Evaluation, graded
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.labels import are_labels
from reflectory.tasks.measures import ACCURACY, measure_of
from reflectory.tasks.problems import Problem

MOST_LABELS = 24  # with more distinct answers, one example of each would make a long prompt
CANDIDATES = 4  # for each example. Among many more, the most different would be the oddest.

_WORD = re.compile(r"[^\W\d]+|[^\w\s]")  # or a sign, but no number


def given_examples(problems: Sequence[Problem], count: int, generator: Generator) -> list[Problem]:
    """With a worked solution or a demonstration if there is one, and else the bare answer."""
    solved = [p for p in problems if (p.dialogue if p.environment else p.solution or p.answer)]
    if not solved:
        return []
    usual = median(map(_length, solved))
    # The shorter half costs less, and leaves more of the context to the problem.
    solved.sort(key=lambda problem: (not problem.solution_turns, _length(problem) > usual))
    chosen = [replace(p, solution=p.solution or p.answer) for p in _covering(solved, count)]
    fitting = demonstrations_that_fit(chosen, generator.chat, generator.max_length)
    return [example for example in fitting if _is_accepted(example, generator)]


def own_examples(
    problems: Sequence[Problem], count: int, generator: Generator, evaluation: Evaluation
) -> list[Problem]:
    """With the model's own right replies or episodes, or its best ones if they have scores."""
    attempts = evaluation.attempts(generator, problems, "Looking for replies to show as examples")
    measure, asked = measure_of(attempts), {problem.id: problem for problem in problems}
    usual = measure.mean(attempts)
    good = [
        attempt
        for attempt in graded(attempts)
        if not attempt.truncated and (attempt.correct or (measure.of(attempt) or 0) > usual)
    ]
    good.sort(key=lambda attempt: -(measure.of(attempt) or 0))
    solved = [replace(asked[a.problem_id], solution=a.response, dialogue=a.dialogue) for a in good]
    return _covering(solved, count)


def _covering(solved: Sequence[Problem], count: int) -> list[Problem]:
    """The first of each answer in turn. If the answers are labels, none is left out."""
    by_answer: dict[str, list[Problem]] = {}
    for problem in solved:
        by_answer.setdefault((problem.answer or "").strip().casefold(), []).append(problem)
    in_turn = [*filter(None, chain(*zip_longest(*by_answer.values())))]
    if len(by_answer) <= MOST_LABELS and are_labels(problem.answer for problem in solved):
        return in_turn[: max(count, len(by_answer))]
    return _varied(in_turn[: CANDIDATES * count], count)


def _varied(candidates: Sequence[Problem], count: int) -> list[Problem]:
    """Each shares the fewest words with those before it, so that they show several kinds."""
    left = {
        one: {*_WORD.findall(" ".join([one.question, *one.solution_turns]))} for one in candidates
    }
    chosen, seen = list[Problem](), set[str]()

    def sameness(problem: Problem) -> tuple[bool, float]:
        return not problem.solution_turns, len(left[problem] & seen) / max(len(left[problem]), 1)

    while left and len(chosen) < count:
        chosen.append(min(left, key=sameness))
        seen |= left.pop(chosen[-1])
    return chosen


def _is_accepted(example: Problem, generator: Generator) -> bool:
    """A reply in a form that the grader rejects would teach the model to fail."""
    if example.environment or example.answer is None or example.is_ranked:
        return True
    if example.solution != example.answer and grader_of(example).headline != ACCURACY.name:
        return True  # a score does not say whether a solution is good enough
    [asked] = encode_prompts(generator, [Request(example)], 0)
    written = asked.extended(generator.chat.solution(example), Author.DEMONSTRATION)
    return assign_rewards([replace(written, text=example.solution or "")])[0].correct


def _length(problem: Problem) -> int:
    texts = problem.earlier, problem.question, problem.later, *problem.solution_turns
    return sum(map(len, texts))
