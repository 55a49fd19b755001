"""Whether a method's private context, such as a golden negative, helps the start that reads it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from reflectory.engine.attempts import as_attempt, roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import POLICY, Request
from reflectory.evaluation.probes.findings import FIX_THE_GRADER, Finding, side_of
from reflectory.evaluation.probes.forecasts import Forecast
from reflectory.evaluation.probes.rounds import Allowance, prompt_tokens
from reflectory.evaluation.scores import Scores
from reflectory.seeding import derive_seed
from reflectory.tasks.problems import Attempt, Problem, by_problem
from reflectory.tasks.prompts import ContextBank

MAX_TRUNCATED_SHARE = 0.25  # from here on, accuracy says more about length than about the context
MOST_GROWTH = 8  # the factor by which a cap of the probe's own choosing may grow
# Whose text a problem is shown: that of the problem so many places on
OFFSETS = {"direct": None, "own": 0, "control": 1}


@dataclass
class ContextCheck:
    """Results with a problem's own text, against none and against another problem's."""

    model: LanguageModel
    bank: ContextBank
    sampling: Sampling
    samples: int = 1
    picks_cap: bool = True  # doubles `max_new_tokens` while replies are cut off
    _attempts: dict[str, list[Attempt]] = field(default_factory=lambda: defaultdict(list))

    def run(self, problems: Sequence[Problem], allowance: Allowance, seed: int) -> None:
        chosen = [p for p in problems if p.id in self.bank.texts and p.answer is not None]
        longest = self.sampling.max_new_tokens * (MOST_GROWTH if self.picks_cap else 1)
        for places in allowance.rounds(range(len(chosen)) if chosen[1:] else ()):
            asked = {name: [*self._requests(chosen, places, n)] for name, n in OFFSETS.items()}
            found = self._attempt(asked, longest, derive_seed(seed, places[0]))
            for name, attempts in found.items():
                self._attempts[name] += attempts
            if allowance.may_stop(places[-1] + 1) and self._can_tell():
                return

    def _attempt(
        self, asked: dict[str, list[Request]], longest: int, seed: int
    ) -> dict[str, list[Attempt]]:
        """All three conditions have one cap and the same random numbers."""
        prompts = (prompt_tokens(self.model, one) for own in asked.values() for one in own)
        longest = min(longest, self.model.max_length - max(prompts))
        if self.picks_cap and 0 < longest < self.sampling.max_new_tokens:  # for longer prompts
            self.sampling = self.sampling.model_copy(update={"max_new_tokens": longest})
        while True:
            generator, cap = LocalGenerator(self.model), self.sampling.max_new_tokens
            found = {
                name: [*map(as_attempt, roll_out(generator, requests, self.sampling, seed))]
                for name, requests in asked.items()
            }
            if cap >= longest or _cut_off(found) < MAX_TRUNCATED_SHARE:
                return found
            longer = {"max_new_tokens": min(2 * cap, longest)}
            self.sampling = self.sampling.model_copy(update=longer)

    def _requests(
        self, problems: Sequence[Problem], places: Sequence[int], offset: int | None
    ) -> Iterator[Request]:
        for place in places:
            problem = problems[place]
            texts = self.bank.texts[problems[(place + (offset or 0)) % len(problems)].id]
            for sample in range(self.samples):
                context = self.bank.show(problem.question, texts[sample % len(texts)])
                yield Request(problem, contexts={} if offset is None else {POLICY: context})

    def _can_tell(self) -> bool:
        forecasts = (self.gain_over(other) for other in ("direct", "control"))
        return all(forecast and forecast.is_settled(0) for forecast in forecasts)

    def gain_over(self, other: str) -> Forecast | None:
        """None if cut-offs or the grader's faults leave nothing to go by."""
        if not self._attempts or _cut_off(self._attempts) >= MAX_TRUNCATED_SHARE:
            return None
        ours, theirs = (Scores.of(self._attempts[name]) for name in ("own", other))
        own, others = (by_problem(self._attempts[name]) for name in ("own", other))
        pairs = ([ours.measure.values(side[key]) for side in (own, others)] for key in own)
        gains = [fmean(first) - fmean(second) for first, second in pairs if first and second]
        return Forecast.mean_of(gains, ours.span_with(theirs) or 1) if gains else None

    def findings(self) -> Iterator[Finding]:
        name = self.bank.name
        if not self._attempts:
            advice = f"Too few problems have a {self.bank.placeholder} to try. Trace more of them."
            yield Finding(name, None, 0, advice, "neither")
            return
        scores = {condition: Scores.of(found) for condition, found in self._attempts.items()}
        gain, lead = (scores["own"].gain_over(scores[other]) for other in ("direct", "control"))
        faults = fmean(bool(a.grading_fault) for own in self._attempts.values() for a in own)
        problems = scores["own"].problems
        if faults and side_of(gain, 0) == "neither":
            advice = f"{faults:.1%} of the replies could not be graded. {FIX_THE_GRADER}"
            yield Finding(name, gain, problems, advice, "neither")
            return
        if (cut_off := _cut_off(self._attempts)) >= MAX_TRUNCATED_SHARE:
            advice = (
                f"Up to {cut_off:.0%} of replies were cut off at {self.sampling.max_new_tokens:,} "
                "tokens, so this says little. Set a higher `probe.max_new_tokens`."
            )
            yield Finding(name, gain, problems, advice, "neither")
            return
        advice = {
            "for": "The starting model does better with this context than without.",
            "against": "The starting model does worse with this context. Reword it, or drop it.",
            "neither": "The probe can't tell whether this context helps. Raise "
            "`probe.problems` to narrow the interval.",
        }[side_of(gain, 0)]
        yield Finding(name, gain, problems, advice, side_of(gain, 0))
        advice = {
            "for": "A problem's own text helps more than another's: the model reads it.",
            "against": "Another problem's text does better than a problem's own.",
            "neither": "The probe can't tell a problem's own text from another's.",
        }[side_of(lead, 0)]
        yield Finding(f"{name}/over_control", lead, problems, advice)


def _cut_off(attempts: dict[str, list[Attempt]]) -> float:
    return max(fmean(attempt.truncated for attempt in own) for own in attempts.values())
