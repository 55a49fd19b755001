"""A teacher's traces for hard problems: hinted, or repaired from where it began to doubt."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.thoughts import (
    PASS_TOKENS,
    Thoughts,
    as_reply,
    continue_generation,
    shown,
)
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import Scores, View
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.seeding import derive_seed
from reflectory.settings import ModelName, Settings
from reflectory.tables import write_table
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import Context, fill, with_placeholders

REPAIRS = "repairs.parquet"
ORIGINS = ("unaided", "hinted", "repaired")
SHORTCUT_EPSILON = 0.01


@dataclass(frozen=True)
class Worked:
    """A right trace."""

    problem_id: str
    question: str
    origin: str
    response: str
    failure: str = ""  # that it repairs
    shortcut_score: float | None = None
    kept: bool = True


def steps_to_keep(entropies: Sequence[float]) -> int:
    """Those before the largest rise within the first third, or else the first two."""
    rises = np.diff(entropies[: max(math.ceil(len(entropies) / 3), 2)])
    return int(rises.argmax()) + 1 if len(rises) else 0


def shortcut_score(perplexities: Sequence[float], answer_nlls: Sequence[float]) -> float:
    """High where a surprising step leaves no doubt about the answer."""
    pairs = zip(perplexities, answer_nlls, strict=True)
    return max(perplexity / (nll + SHORTCUT_EPSILON) for perplexity, nll in pairs)


class Repairs(Settings):
    """A teacher's right traces: unaided, hinted, or repaired from a failure."""

    kind: Literal["repairs"]
    traces: TracesName
    """The teacher's attempts, several at each problem."""
    model: ModelName
    """The model that made them. It cannot be an endpoint, since entropies are needed."""
    hint_prompt: Annotated[str, with_placeholders("question")] = (
        "{question}\n\nThe result will be {answer}. Show the working that leads to it."
    )
    """The teacher's prompt, with `{question}` and `{answer}`."""
    hinted_below: float = Field(default=0.5, ge=0, le=1)
    """Problems with a lower pass rate are tried afresh, with the hint."""
    repaired_up_to: float = Field(default=1 / 30, ge=0, le=1)
    """Problems with at most this pass rate have their failures repaired."""
    failures: NonNegativeInt = 10
    """The most to repair for one problem."""
    continuations: PositiveInt = 20
    """Tries at each failure, and at each hinted problem."""
    shortcuts: float = Field(default=0.2, ge=0, lt=1)
    """The share of traces with the highest shortcut scores, which is dropped."""
    thoughts: Thoughts = Field(default_factory=Thoughts)
    """How a reply is split into steps."""
    sampling: Sampling = Field(default_factory=Sampling)
    """Its `max_new_tokens` limits the whole repaired reply."""
    seed: int = 0
    """Of the sampling."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        teacher, counts = resources.model(self.model), Counter(kept=0, failures_tried=0)
        unaided: list[Worked] = []
        starts: list[tuple[Trajectory, Worked]] = []
        for problem, attempts in attempts_by_problem(resources.folder(self.traces)):
            if not (judged := [attempt for attempt in attempts if attempt.has_verdict]):
                continue
            blank = Worked(problem.id, problem.question, "unaided", "")
            right = dict.fromkeys(a.response for a in judged if a.correct and not a.truncated)
            wrong = dict.fromkeys(a.response for a in judged if not a.correct and a.response)
            unaided += [replace(blank, response=text) for text in right]
            if not problem.answer:
                counts["problems_with_no_answer"] += 1
                continue
            rate = fmean(bool(attempt.correct) for attempt in judged)
            if rate < self.hinted_below:
                [start] = encode_prompts(teacher, [Request(problem)], 0)
                starts.append((start, replace(blank, origin="hinted")))
            for text in [*wrong][: self.failures] if rate <= self.repaired_up_to else ():
                start = self._before_doubt(teacher, as_reply(teacher, problem, text))
                # With nothing of it kept, or no room left, there would be no repair to speak of.
                can_go_on = 0 < len(start.reply) < self.sampling.max_new_tokens
                counts["failures_tried" if can_go_on else "failures_with_no_usable_start"] += 1
                starts += [(start, replace(blank, origin="repaired", failure=text))] * can_go_on
        aided = [*dict.fromkeys(self._right_continuations(teacher, starts))]
        rows = unaided + self._filtered(teacher, aided)
        write_table(out / REPAIRS, Worked, rows)

        kept = [row for row in rows if row.kept]
        counts["kept"], counts["dropped/shortcut"] = len(kept), len(rows) - len(kept)
        counts["failures_repaired"] = len({(r.problem_id, r.failure) for r in kept if r.failure})
        counts.update({origin: sum(r.origin == origin for r in kept) for origin in ORIGINS})
        return counts

    def _before_doubt(self, teacher: LanguageModel, failure: Trajectory) -> Trajectory:
        scores = Scores(View(teacher), [failure], teacher, 1, PASS_TOKENS)
        [entropies] = scores.share.map(lambda at: [scores.at(at).entropy()], scores.vocabulary_size)
        steps = self.thoughts.steps(teacher.chat, failure.reply)
        doubted = steps[steps_to_keep([float(entropies[step].mean()) for step in steps])]
        return failure.paused_after(doubted.start)

    def _right_continuations(
        self, teacher: LanguageModel, starts: list[tuple[Trajectory, Worked]]
    ) -> Iterator[tuple[Problem, Worked]]:
        def hinted(start: Trajectory) -> Trajectory:
            problem = start.request.problem
            text = fill(self.hint_prompt, question=problem.question, answer=problem.answer or "")
            return shown(teacher, start, Context(text, "", ""), self.sampling.max_new_tokens)

        asked = [one for start, _ in starts for one in [hinted(start)] * self.continuations]
        seed = derive_seed(self.seed, "repairs")
        for n, made in enumerate(
            assign_rewards(continue_generation(teacher, asked, self.sampling, seed, "Repairing"))
        ):
            if made.correct:
                row = starts[n // self.continuations][1]
                yield made.request.problem, replace(row, response=made.text)

    def _filtered(
        self, teacher: LanguageModel, aided: list[tuple[Problem, Worked]]
    ) -> list[Worked]:
        scores = [self._score(teacher, as_reply(teacher, p, row.response)) for p, row in aided]
        worst = sorted(range(len(aided)), key=lambda n: -scores[n])
        dropped = set(worst[: int(self.shortcuts * len(aided))])
        return [
            replace(row, shortcut_score=scores[n], kept=n not in dropped)
            for n, (_, row) in enumerate(aided)
        ]

    def _score(self, teacher: LanguageModel, trace: Trajectory) -> float:
        """As the teacher reads it without the hint."""
        logprobs = Scores(View(teacher), [trace], teacher, 1, PASS_TOKENS).sampled.double()
        steps, answer = self.thoughts.steps(teacher.chat, trace.reply), trace.request.problem.answer
        expected = self.thoughts.answer_logprobs(
            teacher, [(trace, s.stop, answer or "") for s in steps]
        )
        return shortcut_score(
            [float((-logprobs[s].mean()).exp()) for s in steps], (-expected).tolist()
        )
