"""Preference pairs: a right and a wrong reply to one problem."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from reflectory.engine.attempts import roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import POLICY, Request
from reflectory.mining.skills import Analysis, Rejected, Skill
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.mining.writers import TextGenerator, find_text_generator
from reflectory.settings import ModelName, Settings
from reflectory.tables import write_table
from reflectory.tasks.problems import Attempt
from reflectory.tasks.prompts import in_context, with_placeholders

PAIRS = "pairs.parquet"


@dataclass(frozen=True)
class Pair:
    problem_id: str
    question: str
    chosen: str
    rejected: str
    hint: str = ""  # for people to read; it is never trained on


def _finished(attempts: list[Attempt], correct: bool) -> list[Attempt]:
    """Distinct and finished. Training ends each on a stop token, which a cut reply never had."""
    usable = (a for a in attempts if a.has_verdict and not a.truncated and a.correct == correct)
    return [*{attempt.response: attempt for attempt in usable}.values()]


class Pairs(Settings):
    """Preference pairs of a right and a wrong reply to the same problem."""

    kind: Literal["pairs"]
    traces: TracesName
    """The entry of `traces` to make pairs from. It needs several attempts at each problem."""
    per_problem: PositiveInt = 4
    """The most pairs that are kept for one problem."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        pairs, counts = list[Pair](), Counter(kept=0)
        for problem, attempts in attempts_by_problem(resources.folder(self.traces)):
            right, wrong = _finished(attempts, True), _finished(attempts, False)
            if not (right and wrong):
                counts[f"problems_with_no_{'wrong' if right else 'right'}_reply"] += 1
                continue
            pairs += [
                Pair(problem.id, problem.question, right[n % len(right)].response, bad.response)
                for n, bad in enumerate(wrong[: self.per_problem])
            ]
        write_table(out / PAIRS, Pair, pairs)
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
        failed = [(p, a) for p, own in answered for a in _finished(own, False)[: self.per_problem]]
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
        counts = Counter(kept=len(pairs), failures_tried=len(failed))
        counts.update(f"dropped/{hint.reason}" for hint in hints if isinstance(hint, Rejected))
        counts.update("problems_with_no_answer" for problem, _ in traced if problem.answer is None)
        counts.update("dropped/ungraded" for retry in retries if retry.grading_fault)
        counts["dropped/still_wrong"] = len(hinted) - len(pairs) - counts["dropped/ungraded"]
        return counts
