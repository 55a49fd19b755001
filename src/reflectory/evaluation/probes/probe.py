"""Before training: will an arm beat its start? Start reading at `Probing.run`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.spending import SPENT, Size
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.probes.budget import Budget
from reflectory.evaluation.probes.context_checks import ContextCheck
from reflectory.evaluation.probes.findings import (
    FIX_THE_GRADER,
    MIN_PROBLEMS,
    Finding,
    side_of,
    unless_too_few,
)
from reflectory.evaluation.probes.first_step import FirstStep, group_size
from reflectory.evaluation.probes.forecasts import (
    Forecast,
    Verdict,
    cannot_tell,
    combined,
    verdict_on,
)
from reflectory.evaluation.probes.labels import Labels
from reflectory.evaluation.probes.pilot import Pilot, frozen_start
from reflectory.evaluation.probes.pilot_checks import Comparison, Drift, drift_of
from reflectory.evaluation.probes.rounds import (
    FIRST_ROUND,
    MOST_PROBLEMS,
    Allowance,
    prompt_tokens,
    shuffled,
)
from reflectory.evaluation.probes.settings import Probe, not_probed
from reflectory.methods.arms import Arm, PhaseSettings
from reflectory.methods.base import Method
from reflectory.progress import note
from reflectory.seeding import derive_seed
from reflectory.tasks.problems import Problem
from reflectory.training.objective import Setup
from reflectory.training.rollouts import demonstrations
from reflectory.training.stability import Diverged

TRAINING_SHARE = 0.3  # of the budget
# Of what is left, for an arm that has a teacher and for one that has none. A teacher's worth shows
# best in its signal, and that of grades or solutions only in training.
SIGNAL_SHARE = {True: 0.65, False: 0.25}
CONTEXT_SHARE = 0.25  # of what is left then
# A pilot is not the arm: first steps can lose what later ones win. This is of a score's span.
PILOTS_ERROR = 0.04
ENOUGH_VALIDATION, SET_ASIDE = 64, 0.25  # with fewer, this share of the training problems joins

_ABOUT = {
    "forecast": "The gain over its start that the verdict goes by.",
    "forecast/signal": "The gain that its signal promises, on training problems.",
    "forecast/pilot": "The gain that the pilot points to, on problems that it did not train on.",
}
_ASSUMED = (
    "An assumption, and no measured gain: grades and solutions are expected to win a part of the "
    "room above the start."
)


@dataclass
class Probing:
    """One arm's probe. It loads weights of its own, and is never given a test problem."""

    settings: Probe
    arm: Arm
    problems: list[Problem]  # to train on, before the arm has chosen among them
    resources: Resources
    validation: Sequence[Problem] = ()
    test: Sampling = field(default_factory=Evaluation)  # how the trained arm will be decoded

    def run(self) -> dict[str, Any]:
        """What `reports/probes/ARM.json` holds."""
        if self.arm.methods[-1].answers_by:
            return not_probed("Its model answers by a strategy, which the probe does not run.")
        if not all(method.can_be_probed for method in self.arm.methods):
            return not_probed("It trains inside a model that it must first learn.")
        before = SPENT.copy()
        self._findings, self._parts = list[Finding](), dict[str, Forecast]()
        self._chosen = self.arm.chosen_from(self.problems, self.resources)
        self._budget = Budget(self.settings.budget, self._arms_prompts)
        self._has_teacher = any(named.target.scores_tokens for named in self.arm.references())
        self._drift: Drift | None = None

        self._train_pilot()
        with self._budget.checking():
            self._labels = self._find_labels()
        first_step = self._check_premises()
        if self._pilot:
            self._try_pilot(self._pilot, first_step)
        verdict, advice = self._verdict(first_step)
        steps = sum(map(len, self._pilot.history)) if self._pilot else 0
        return {
            "verdict": verdict,
            "advice": advice,
            "findings": [*map(asdict, self._findings)],
            "cost": dict(SPENT - before),
            **self._budget.account(steps=steps, drift=self._drift.nats if self._drift else None),
        }

    def _train_pilot(self) -> None:
        arm, resources, seed = self.arm, self.resources, derive_seed("pilot", self.settings.seed)
        self._pilot: Pilot | None = None
        self._has_diverged = False
        self._held_out, trained = self._split()
        # A model that has to be sharded does not fit on the probe's one device.
        is_possible = arm.schedule and arm.compute.strategy == "ddp" and self._held_out and trained
        if not (is_possible and self.settings.pilot_steps):
            self._start = resources.model(arm.start)
            return
        policy = resources.trainable(arm.start)
        if arm.adapter:
            arm.adapter.attach(policy, seed)
            frozen_start(arm, policy, resources)  # or a method would load the model again
        left_out = frozenset(p.id for p in self.problems) - {p.id for p in trained}
        setup = Setup(policy, trained, resources, arm.start, left_out=left_out)
        share = self.settings.budget * TRAINING_SHARE
        try:
            if pilot := Pilot.planned(arm, setup, share, self.settings.pilot_steps):
                note("Training a pilot.")
                pilot.train(seed)
                self._pilot, self._budget.arms_flops = pilot, pilot.arms_flops()
                self._budget.is_rl = pilot.has_sampled and not self._has_teacher
        except ReflectoryError as error:  # with its few problems and steps, where the arm may not
            note(f"In the pilot: {error}")
            self._has_diverged = isinstance(error, Diverged)
        self._start = frozen_start(arm, policy, resources)

    def _split(self) -> tuple[list[Problem], list[Problem]]:
        """The problems that the pilot is judged on, and those that it trains on."""

        def usable(problems: Sequence[Problem]) -> list[Problem]:
            own = (p for p in problems if p.domain in (self.arm.domains or [p.domain]))
            return shuffled([*filter(_can_be_tested, own)], "held out", self.settings.seed)

        held_out = usable(self.validation)
        if len(held_out) < ENOUGH_VALIDATION:
            spare = usable(self.problems)
            held_out += spare[: int(SET_ASIDE * len(spare))]
        held_out = [p for p in held_out if p.is_ranked == held_out[0].is_ranked][:MOST_PROBLEMS]
        ids = {problem.id for problem in held_out}
        return held_out, [problem for problem in self._chosen if problem.id not in ids]

    def _find_labels(self) -> Labels | None:
        if not self.arm.schedule or any(problem.is_ranked for problem in self._chosen):
            return None
        return Labels.of(shuffled(self._chosen, "labels", self.settings.seed), self._start)

    def _check_premises(self) -> FirstStep | None:
        """Every phase is tried on the start. The last one's signal gives the forecast."""
        arm, first_step = self.arm, None
        for number, method in enumerate(arm.methods, 1):
            found: list[Finding] = []
            if arm.schedule and (first_step := self._first_step(arm.schedule[number - 1])):
                own = first_step.checks.findings(first_step.problems)
                found += [unless_too_few(one, "Raise `probe.total_rollouts`.") for one in own]
            for check in self._context_checks(method):
                remedy = "Raise `probe.problems`, or trace more problems."
                found += [unless_too_few(one, remedy) for one in check.findings()]
                if not arm.schedule and (gain := check.gain_over("direct")):
                    self._parts["signal"] = gain  # nothing is trained, so the context is all
            prefix = f"phase_{number}/" if len(arm.schedule) > 1 else ""
            self._findings += [replace(one, name=prefix + one.name) for one in found]
        if first_step and (gain := first_step.forecast()):
            self._parts["signal"] = gain
        return first_step

    def _first_step(self, phase: PhaseSettings) -> FirstStep | None:
        start, settings = self._start, self.settings
        left_out = frozenset(p.id for p in self.problems) - {p.id for p in self._chosen}
        setup = Setup(start, self._chosen, self.resources, self.arm.start, left_out=left_out)
        objective = phase.method.objective(setup)
        problems, training = objective.problems, phase.training.in_steps(len(objective.problems))
        if objective.source is demonstrations:
            problems = [p for p in problems if p.answer is not None and not p.is_ranked]
        problems = self._that_fit(shuffled(problems, "signal", settings.seed)[:MOST_PROBLEMS])
        if not problems:
            return None
        if self._has_teacher or objective.source is demonstrations:
            # These learn from replies of any length, which must end to be right or wrong.
            cap = self._cap(problems, has_context=bool(objective.guides or objective.reviews))
            training = training.model_copy(update={"max_new_tokens": cap})
        labels = self._labels if all(map(_can_be_tested, problems)) else None
        first_step = FirstStep(start, objective, training, labels, self.test.temperature)
        first_step.pilot_learnt = bool(self._pilot and self._pilot.had_untied_groups)
        size = settings.total_rollouts and max(settings.total_rollouts // group_size(objective), 1)
        share = SIGNAL_SHARE[self._has_teacher] / len(self.arm.schedule)
        note(f"Probing the signal of {phase.method.name}.")
        with self._budget.checking(share, size) as allowance:
            first_step.run(problems, allowance, settings.seed, settings.smallest_gain)
        return first_step

    def _context_checks(self, method: Method) -> Iterator[ContextCheck]:
        settings = self.settings
        for bank in method.context_banks(self.resources):
            own = [problem for problem in self._chosen if problem.id in bank.texts]
            own = shuffled(own, "context", settings.seed)[: settings.problems or MOST_PROBLEMS]
            sampling = Sampling(
                **settings.model_dump(include={"temperature", "top_p", "batch_rows"}),
                max_new_tokens=settings.max_new_tokens or self._trained_cap or self._cap(own),
            )
            picks_cap = not settings.max_new_tokens
            check = ContextCheck(self._start, bank, sampling, settings.samples, picks_cap)
            note(f"Probing {bank.name}.")
            with self._budget.checking(CONTEXT_SHARE, settings.problems) as allowance:
                check.run(own, allowance, settings.seed)
            yield check

    def _try_pilot(self, pilot: Pilot, first_step: FirstStep | None) -> None:
        has_groups = first_step and first_step.checks.tied is not None
        if not pilot.has_learnt and (has_groups or "signal" in self._parts):
            return  # its few groups may have been tied by chance
        drift = Drift(0)
        if first_step and first_step.kept:
            are_labels = bool(first_step.labels)
            temperature = 1 if are_labels else first_step.training.temperature
            drift = self._drift = drift_of(pilot, first_step.kept, temperature, are_labels)
        if drift.is_still or not (problems := self._that_fit(self._held_out)):
            return
        note("Comparing the pilot with its start.")
        allowance = Allowance(self._budget.left, guess=pilot.flops_of_a_prompt())
        comparison = Comparison(pilot, self._start, problems, allowance)
        if problems[0].is_ranked:
            rounds = comparison.by_ranking()
        elif self._labels and self._drift:
            rounds = comparison.by_labels(self._labels, self.test.temperature, drift)
        else:
            own = {"max_new_tokens": self._cap(problems), "batch_rows": self.settings.batch_rows}
            rounds = comparison.by_replies(self.test.model_copy(update=own), self.settings.seed)
        for gain in rounds:
            if not drift.is_far:
                gain = gain.doubted(PILOTS_ERROR * gain.span)
            self._parts["pilot"] = gain
            if gain.is_settled(self.settings.smallest_gain):
                break

    def _verdict(self, first_step: FirstStep | None) -> tuple[Verdict, str]:
        parts, drift, least = self._parts, self._drift, self.settings.smallest_gain
        counted = [*parts.values()]
        if drift and drift.is_far and (tried := parts.get("pilot")):
            # A few lucky replies must not outvote the signal, so it decides alone only by harm.
            counted = [tried] if tried.problems >= MIN_PROBLEMS and tried.value < 0 else counted
        if "signal" not in parts and not any(one.value for one in counted):
            counted = []  # that a short pilot changed no score says nothing of the whole run
        is_still = bool(drift and drift.is_still)
        forecast = None if is_still or self._has_diverged else combined(counted, least)
        named = {"forecast": forecast} | {f"forecast/{name}": one for name, one in parts.items()}
        is_assumed = first_step and not first_step.has_teacher
        about = _ABOUT | ({"forecast/signal": _ASSUMED} if is_assumed else {})
        self._findings[:0] = [_as_finding(n, one, about[n]) for n, one in named.items() if one]

        if self._has_diverged:
            return "harmful", (
                "The probe expects its training to fail, because the pilot diverged. Lower its "
                "learning_rate, or raise its warmup_steps."
            )
        has_faults = any(FIX_THE_GRADER in finding.advice for finding in self._findings)
        if has_faults and "signal" not in parts:
            return cannot_tell(FIX_THE_GRADER)
        if is_still:
            return "no_gain", (
                "The probe expects no gain over its start, because the whole run would hardly "
                "change the model. Its learning rate is too low, or its signal is empty."
            )
        if forecast:
            verdict, advice = verdict_on(forecast, least)
            lack = "Its pilot showed nothing" if self._pilot else "No pilot ran"
            unseen = f" {lack}, so this ignores the arm's learning rate and length."
            return verdict, advice + unseen * bool(self.arm.schedule and "pilot" not in parts)
        if not any(map(_can_be_tested, self._chosen)) or not (self.arm.schedule or self._findings):
            return "not_probed", "It has no answers, or trains nothing, so there is no verdict."
        if counted:
            return cannot_tell("It measured too few problems. Raise `probe.budget`, or add some.")
        return cannot_tell("It saw no better and worse replies to compare. Raise `probe.budget`.")

    @property
    def _arms_prompts(self) -> float:
        lengths = [phase.training for phase in self.arm.schedule]
        steps = [training.most_steps(len(self._chosen)) or math.inf for training in lengths]
        return sum(n * t.prompts_per_step for n, t in zip(steps, lengths, strict=True)) or math.inf

    @property
    def _trained_cap(self) -> int:
        return self.arm.schedule[-1].training.max_new_tokens if self.arm.schedule else 0

    def _that_fit(self, problems: Sequence[Problem]) -> list[Problem]:
        """Curation may not have measured them with a reply, if the arm writes none to them."""
        start = self._start
        least = (
            self._labels.longest if self._labels else min(self._trained_cap, start.max_length // 4)
        )
        return [p for p in problems if prompt_tokens(start, Request(p)) + least <= start.max_length]

    def _cap(self, problems: Sequence[Problem], has_context: bool = False) -> int:
        """The test's own cap, as far as the models' contexts and the budget allow.

        A cap costs nothing until replies reach it, which those of a ruined pilot all may.
        """
        teachers = (named.name for named in self.arm.references() if named.target.scores_tokens)
        context = min(m.max_length for m in (self._start, *map(self.resources.model, teachers)))
        prompts = (prompt_tokens(self._start, Request(problem)) for problem in problems)
        size, room = Size.of(self._start), max(context - max(prompts, default=0), 1)
        affordable = self._budget.left / (2 * FIRST_ROUND * (size.trunk + size.head))
        # A method's private context needs room too.
        longer = min(self.test.max_new_tokens, affordable, room // 2 if has_context else room)
        return int(min(max(longer, min(self._trained_cap, self.test.max_new_tokens)), room))


def _can_be_tested(problem: Problem) -> bool:
    return problem.answer is not None or problem.is_ranked


def _as_finding(name: str, forecast: Forecast, advice: str) -> Finding:
    estimate = forecast.interval()
    return Finding(name, estimate, forecast.problems, advice, side_of(estimate, 0))


def probe_metrics(probed: dict[str, Any]) -> dict[str, float]:
    metrics = {
        f"{finding['name']}/{part}": number
        for finding in probed["findings"]
        for part, number in (finding["estimate"] or {}).items()
    }
    if pilot := probed["pilot"]:
        metrics["share"] = probed["share"]
        metrics |= {f"pilot/{name}": value for name, value in pilot.items() if value is not None}
    return metrics
