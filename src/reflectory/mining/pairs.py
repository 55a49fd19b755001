"""Preference pairs: a good and a bad reply to one problem."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt

from reflectory.engine.attempts import roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import POLICY, Request
from reflectory.mining.skills import Analysis, Rejected, Skill
from reflectory.mining.traces import PROBLEMS, TracesName, attempts_by_problem
from reflectory.mining.writers import TextGenerator, find_text_generator
from reflectory.settings import ModelName, Settings
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import in_context, with_placeholders

PAIRS = "pairs.parquet"


@dataclass(frozen=True)
class Pair:
    problem_id: str
    question: str
    chosen: str
    rejected: str
    hint: str = ""  # only `srpo` trains on it


@dataclass(frozen=True)
class Feedback(Problem):
    """A problem with a good reply as its `solution`, a bad one, or a pair of both."""

    rejected: str | None = None

    @classmethod
    def on(cls, problem: Problem, good: str | None, bad: str | None) -> Self:
        return cls(**with_solution(problem, good), rejected=bad)


def with_solution(problem: Problem, solution: str | None) -> dict[str, Any]:
    """The fields of a problem with this solution, for a subclass to add its own to."""
    return {f.name: getattr(problem, f.name) for f in fields(Problem)} | {"solution": solution}


def paired(feedback: Sequence[Feedback]) -> list[Feedback]:
    """Its own pairs, and then each distinct bad reply with a good one to the same problem."""
    pairs, singles = [], defaultdict(list)
    for one in feedback:
        if one.solution is None or one.rejected is None:
            singles[one.id].append(one)
        else:
            pairs.append(one)
    for own in singles.values():
        good = dict.fromkeys(one.solution for one in own if one.solution is not None)
        bad = dict.fromkeys(one.rejected for one in own if one.rejected not in (None, *good))
        pairs += [replace(own[0], solution=g, rejected=b) for g, b in zip(cycle(good), bad)]
    return pairs


def read_pairs(folder: Path) -> list[Feedback]:
    """A pair holds only its question, and so its whole problem is stored beside it."""
    stored = read_table(folder / PROBLEMS, Problem) if (folder / PROBLEMS).exists() else []
    known = {problem.id: problem for problem in stored}
    return [
        Feedback.on(known.get(p.problem_id) or Problem(p.question), p.chosen, p.rejected)
        for p in read_table(folder / PAIRS, Pair)
    ]


def feedback_by_problem(traces: Path) -> list[tuple[Problem, list[Feedback]]]:
    """The pairs that an imported file gave for each problem, or else its graded attempts."""
    given = defaultdict(list)
    for pair in read_pairs(traces) if (traces / PAIRS).exists() else ():
        given[pair.id].append(pair)

    return [
        (problem, given[problem.id] or _judged(problem, [*filter(_is_usable, attempts)]))
        for problem, attempts in attempts_by_problem(traces)
    ]


def _judged(problem: Problem, attempts: list[Attempt]) -> list[Feedback]:
    """A score may have any range, so it is good or bad only beside the problem's other scores."""
    scores = [attempt.score or 0 for attempt in attempts]
    verdicts = [(attempt, bool(attempt.correct)) for attempt in attempts]
    if not {*scores} <= {0, 1} and attempts[0].measure != "accuracy":
        leads = [score - fmean(scores) for score in scores]
        # The best and the worst come first, and so make the first pair.
        ranked = sorted(zip(attempts, leads, strict=True), key=lambda one: -abs(one[1]))
        verdicts = [(attempt, lead > 0) for attempt, lead in ranked if abs(lead) > 1e-9]
    return [
        Feedback.on(problem, *((a.response, None) if is_good else (None, a.response)))
        for a, is_good in verdicts
    ]


def _is_usable(attempt: Attempt) -> bool:
    """Training ends each reply on a stop token, which one that was cut off never had."""
    return attempt.has_verdict and not attempt.truncated


def _failures(attempts: list[Attempt]) -> list[Attempt]:
    return [*{a.response: a for a in attempts if _is_usable(a) and not a.correct}.values()]


class Pairs(Settings):
    """Preference pairs of a right and a wrong reply to one problem, or a better and a worse one."""

    kind: Literal["pairs"]
    traces: TracesName
    """The entry of `traces` to make pairs from. It needs several attempts at each problem."""
    per_problem: PositiveInt = 4
    """The most pairs that are kept for one problem."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        pairs, counts = list[Pair](), Counter(kept=0)
        traced = feedback_by_problem(resources.folder(self.traces))
        for problem, feedback in traced:
            if not (made := paired(feedback)):
                has_right = any(one.solution is not None for one in feedback)
                counts[f"problems_with_no_{'wrong' if has_right else 'right'}_reply"] += 1
            pairs += [
                Pair(problem.id, problem.question, pair.solution or "", pair.rejected or "")
                for pair in made[: self.per_problem]
            ]
        write_table(out / PAIRS, Pair, pairs)
        write_table(out / PROBLEMS, Problem, [problem for problem, _ in traced])
        counts["kept"] = len(pairs)
        return counts


class HintedPairs(Settings):
    """Preference pairs of a failed attempt and the right reply that a critic's hint led to."""

    kind: Literal["hinted_pairs"]
    traces: TracesName
    """The entry of `traces` that holds the failed attempts."""
    model: ModelName
    """The model that made those attempts. It tries each failed one again, with the hint."""
    annotator: TextGenerator
    """The model or endpoint that writes the hints."""
    analysis: Analysis = Field(default_factory=Analysis)
    """How the annotator is asked for a hint."""
    prompt: Annotated[str, with_placeholders("question", "hint")] = "{question}\n\nAdvice: {hint}"
    """The prompt of the retry. It must contain `{question}` and `{hint}`."""
    per_problem: PositiveInt = 4
    """The most failed attempts that are retried for one problem."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the retries are sampled."""
    seed: int = 0
    """The random seed for sampling the hints and the retries."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        traced = attempts_by_problem(resources.folder(self.traces))
        answered = [(problem, own) for problem, own in traced if problem.answer is not None]
        failed = [(p, a) for p, own in answered for a in _failures(own)[: self.per_problem]]
        annotator = find_text_generator(self.annotator, resources)
        hints = self.analysis.write_skills(annotator, [a for _, a in failed], self.seed, "Hinting")
        hinted = [
            (*one, h.text) for one, h in zip(failed, hints, strict=True) if isinstance(h, Skill)
        ]
        requests = [
            Request(p).showing(POLICY, in_context(self.prompt, "hint", hint, question=p.question))
            for p, _, hint in hinted
        ]
        generator = resources.generator(self.model)
        retries = roll_out(generator, requests, self.sampling, self.seed, "Retrying")
        pairs = [
            Pair(problem.id, problem.question, retry.text, failure.response, hint)
            for (problem, failure, hint), retry in zip(hinted, retries, strict=True)
            if retry.correct
        ]
        write_table(out / PAIRS, Pair, pairs)
        write_table(out / PROBLEMS, Problem, [problem for problem, _ in traced])
        counts = Counter(kept=len(pairs), failures_tried=len(failed))
        counts.update(f"dropped/{hint.reason}" for hint in hints if isinstance(hint, Rejected))
        counts.update("problems_with_no_answer" for problem, _ in traced if problem.answer is None)
        counts.update("dropped/ungraded" for retry in retries if retry.grading_fault)
        counts["dropped/still_wrong"] = len(hinted) - len(pairs) - counts["dropped/ungraded"]
        return counts
