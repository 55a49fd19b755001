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
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.generation.reasoning_steps import (
    PASS_TOKENS,
    ReasoningSteps,
    as_reply,
    continue_generation,
    with_context,
)
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import View, score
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
class CorrectTrace:
    """A right trace."""

    problem_id: str
    question: str
    origin: str
    response: str
    failure: str = ""  # that it repairs
    shortcut_score: float | None = None
    kept: bool = True


def steps_to_keep(entropies: Sequence[float]) -> int:
    """How many steps precede the largest rise in entropy within the first third (at least two)."""
    rises = np.diff(entropies[: max(math.ceil(len(entropies) / 3), 2)])
    return int(rises.argmax()) + 1 if len(rises) else 0


def shortcut_score(perplexities: Sequence[float], answer_nlls: Sequence[float]) -> float:
    """High where a surprising step leaves no doubt about the answer."""
    pairs = zip(perplexities, answer_nlls, strict=True)
    return max(perplexity / (nll + SHORTCUT_EPSILON) for perplexity, nll in pairs)


class Repairs(Settings):
    """Collects a teacher's right replies, using hints and repairs on the problems that it fails."""

    kind: Literal["repairs"]
    traces: TracesName
    """The entry of `traces` that holds the teacher's attempts, several at each problem."""
    model: ModelName
    """The model that made those attempts. It cannot be an endpoint, since entropies are needed."""
    hint_prompt: Annotated[str, with_placeholders("question")] = (
        "{question}\n\nThe result will be {answer}. Show the working that leads to it."
    )
    """The teacher's prompt when it is given a hint, with `{question}` and `{answer}`."""
    hinted_below: float = Field(default=0.5, ge=0, le=1)
    """Problems whose pass rate is below this are tried again from the start, with the hint."""
    repaired_up_to: float = Field(default=1 / 30, ge=0, le=1)
    """Problems with at most this pass rate have their failures repaired."""
    failures: NonNegativeInt = 10
    """The most failed attempts that are repaired for one problem."""
    continuations: PositiveInt = 20
    """The number of replies sampled for each failure to repair, and for each hinted problem."""
    shortcuts: float = Field(default=0.2, ge=0, lt=1)
    """The share of hinted and repaired traces to drop. Those dropped have the highest shortcut
    scores, which mark a surprising step that gives the answer away."""
    thoughts: ReasoningSteps = Field(default_factory=ReasoningSteps)
    """How a reply is split into steps."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the replies are sampled. `max_new_tokens` includes the part of a failure that is kept."""
    seed: int = 0
    """The random seed for sampling the replies."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        teacher, counts = resources.model(self.model), Counter(kept=0, failures_tried=0)
        unaided: list[CorrectTrace] = []
        starts: list[tuple[Trajectory, CorrectTrace]] = []
        for problem, attempts in attempts_by_problem(resources.folder(self.traces)):
            if not (judged := [attempt for attempt in attempts if attempt.has_verdict]):
                continue
            blank = CorrectTrace(problem.id, problem.question, "unaided", "")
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
        generator = resources.generator(self.model)
        aided = [*dict.fromkeys(self._right_continuations(generator, starts))]
        rows = unaided + self._filtered(teacher, aided)
        write_table(out / REPAIRS, CorrectTrace, rows)

        kept = [row for row in rows if row.kept]
        counts["kept"], counts["dropped/shortcut"] = len(kept), len(rows) - len(kept)
        counts["failures_repaired"] = len({(r.problem_id, r.failure) for r in kept if r.failure})
        counts.update({origin: sum(r.origin == origin for r in kept) for origin in ORIGINS})
        return counts

    def _before_doubt(self, teacher: LanguageModel, failure: Trajectory) -> Trajectory:
        scores = score(View(teacher), [failure], teacher, 1, PASS_TOKENS)
        [entropies] = scores.share.map(lambda at: [scores.at(at).entropy()], scores.vocabulary_size)
        steps = self.thoughts.steps(teacher.chat, failure.reply)
        doubted = steps[steps_to_keep([float(entropies[step].mean()) for step in steps])]
        return failure.paused_after(doubted.start)

    def _right_continuations(
        self, generator: Generator, starts: list[tuple[Trajectory, CorrectTrace]]
    ) -> Iterator[tuple[Problem, CorrectTrace]]:
        limit = self.sampling.max_new_tokens

        def hinted(start: Trajectory) -> Trajectory:
            problem = start.request.problem
            text = fill(self.hint_prompt, question=problem.question, answer=problem.answer or "")
            return with_context(generator, start, Context(text, "", ""), limit)

        asked = [one for start, _ in starts for one in [hinted(start)] * self.continuations]
        seed = derive_seed(self.seed, "repairs")
        continued = continue_generation(generator, asked, self.sampling, seed, "Repairing")
        for n, made in enumerate(assign_rewards(continued)):
            if made.correct:
                row = starts[n // self.continuations][1]
                yield made.request.problem, replace(row, response=made.text)

    def _filtered(
        self, teacher: LanguageModel, aided: list[tuple[Problem, CorrectTrace]]
    ) -> list[CorrectTrace]:
        scores = [self._shortcut_score(teacher, problem, row.response) for problem, row in aided]
        worst = sorted(range(len(aided)), key=lambda n: -scores[n])
        dropped = set(worst[: int(self.shortcuts * len(aided))])
        return [
            replace(row, shortcut_score=scores[n], kept=n not in dropped)
            for n, (_, row) in enumerate(aided)
        ]

    def _shortcut_score(self, teacher: LanguageModel, problem: Problem, response: str) -> float:
        """As the teacher reads it without the hint."""
        trace = as_reply(teacher, problem, response)
        logprobs = score(View(teacher), [trace], teacher, 1, PASS_TOKENS).sampled.double()
        steps, answer = self.thoughts.steps(teacher.chat, trace.reply), problem.answer
        expected = self.thoughts.answer_logprobs(
            teacher, [(trace, s.stop, answer or "") for s in steps]
        )
        return shortcut_score(
            [float((-logprobs[s].mean()).exp()) for s in steps], (-expected).tolist()
        )
