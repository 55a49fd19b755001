"""Before training: is an arm's signal worth training on?"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any

from pydantic import Field, PositiveInt

from reflectory.engine.attempts import as_attempt, roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import SPENT
from reflectory.engine.trajectory import POLICY, Request
from reflectory.evaluation.probes.findings import (
    VERDICTS,
    Finding,
    side_of,
    unless_too_few,
    verdict_on,
)
from reflectory.evaluation.probes.signal_checks import FIX_THE_GRADER, check_signals, ungraded
from reflectory.evaluation.scores import Scores
from reflectory.methods.arms import Arm
from reflectory.progress import note
from reflectory.seeding import derive_seed
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import ContextBank
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrations
from reflectory.training.settings import Training

DEFAULT_GROUP_SIZE = 4  # replies to rank, for a method that itself samples only one
MAX_TRUNCATED_SHARE = 0.25  # from here on, accuracy says more about length than about the context


class Probe(Sampling):
    """How each arm's training signal is measured before it is trained."""

    problems: int = Field(default=64, ge=2)
    """The number of training problems that the starting model tries both with and without a
    method's private context, such as a hint. This block's sampling keys apply to those attempts."""
    samples: PositiveInt = 1
    """The number of attempts at each of those problems, with and without the context."""
    total_rollouts: int = Field(default=256, ge=2)
    """The number of replies on which the arm's rewards and teachers are examined. They are sampled
    with the arm's own training settings."""
    seed: int = 0
    """The random seed for the probe's choice of problems and its sampling."""

    def run(self, arm: Arm, problems: Sequence[Problem], resources: Resources) -> dict[str, Any]:
        """Every phase is tried on the arm's starting model."""
        spent, model = SPENT.copy(), resources.model(arm.start)
        findings: list[Finding] = []
        for number, (method, phase) in enumerate(zip_longest(arm.methods, arm.schedule), 1):
            found: list[Finding] = []
            if phase:
                objective = method.objective(Setup(model, problems, resources, arm.start))
                found += self.try_signals(model, objective, phase.training)
            for bank in method.context_banks(resources):
                tried = self.try_context(model, problems, bank)
                remedy = "Raise `probe.problems`, or trace more problems."
                found += [unless_too_few(finding, remedy) for finding in tried]
            prefix = f"phase_{number}/" if len(arm.schedule) > 1 else ""
            findings += [replace(finding, name=prefix + finding.name) for finding in found]
        return {
            "verdict": (verdict := verdict_on(findings)),
            "advice": VERDICTS[verdict],
            "findings": list(map(asdict, findings)),
            "cost": dict(SPENT - spent),
        }

    def try_signals(
        self, model: LanguageModel, objective: Objective, training: Training
    ) -> Iterator[Finding]:
        """Take training's first step, as far as the update."""
        if objective.source is demonstrations:
            return
        group = objective.rollouts if objective.rollouts > 1 else DEFAULT_GROUP_SIZE
        # A problem drawn twice would count as two in the intervals.
        prompts = min(max(self.total_rollouts // group, 1), len(objective.problems))
        note(f"Probing the signals of {prompts * group} rollouts.")
        in_steps = training.in_steps(len(objective.problems))
        sized = in_steps.model_copy(update={"prompts_per_step": prompts})
        step = Step(0, derive_seed("probe", self.seed), model, sized)
        plain = replace(objective, source=None, generate=None, rollouts=group)
        rollouts = plain.collect(step)
        yield from ungraded(step)
        if rollouts:
            loss_batch = plain.loss_batch(step, rollouts)
            for finding in check_signals(loss_batch.batch, loss_batch.signals):
                yield unless_too_few(finding, "Raise `probe.total_rollouts`.")

    def try_context(
        self, model: LanguageModel, problems: Sequence[Problem], bank: ContextBank
    ) -> Iterator[Finding]:
        """Accuracy with a problem's own text, against none and against another problem's."""
        chosen = [p for p in problems if p.id in bank.texts and p.answer is not None]
        if len(chosen := chosen[: self.problems]) < 2:
            advice = f"Too few problems have a {bank.placeholder} to try. Trace more of them."
            yield Finding(bank.name, None, len(chosen), advice, "neither")
            return
        scores, cut_off, faults = {}, 0.0, list[bool]()
        for name, offset in {"direct": None, "own": 0, "control": 1}.items():
            requests = list(self._requests(chosen, bank, offset))
            rollouts = roll_out(
                LocalGenerator(model), requests, self, self.seed, f"Probing {bank.name} ({name})"
            )
            attempts = [as_attempt(rollout) for rollout in rollouts]
            scores[name] = Scores.of(attempts)
            faults += [bool(attempt.grading_fault) for attempt in attempts]
            cut_off = max(cut_off, fmean(attempt.truncated for attempt in attempts))

        gain, lead = (scores["own"].gain_over(scores[other]) for other in ("direct", "control"))
        if any(faults) and side_of(gain, 0) == "neither":
            advice = f"{fmean(faults):.1%} of the replies could not be graded. {FIX_THE_GRADER}"
            yield Finding(bank.name, gain, len(chosen), advice, "neither")
            return
        if cut_off >= MAX_TRUNCATED_SHARE:
            advice = (
                f"Up to {cut_off:.0%} of replies were cut off, so this says little. Raise "
                "`probe.max_new_tokens`."
            )
            yield Finding(bank.name, gain, len(chosen), advice, "neither")
            return
        advice = {
            "for": "The starting model does better with this context than without.",
            "against": "The starting model does worse with this context. Reword it, or drop it.",
            "neither": "This context is not shown to help, so plain training may do as well.",
        }[side_of(gain, 0)]
        yield Finding(bank.name, gain, len(chosen), advice, side_of(gain, 0))
        advice = {
            "for": "A problem's own text helps more than another's: the model reads it.",
            "against": "Another problem's text does better than a problem's own.",
            "neither": "Another problem's text does about as well, so its content may not matter.",
        }[side_of(lead, 0)]
        yield Finding(f"{bank.name}/over_control", lead, len(chosen), advice)

    def _requests(
        self, problems: Sequence[Problem], bank: ContextBank, offset: int | None
    ) -> Iterator[Request]:
        """Each problem with the text of the one `offset` places on."""
        for index, problem in enumerate(problems):
            texts = bank.texts[problems[(index + (offset or 0)) % len(problems)].id]
            for sample in range(self.samples):
                context = bank.show(problem.question, texts[sample % len(texts)])
                yield Request(problem, contexts={} if offset is None else {POLICY: context})


def probe_metrics(probed: dict[str, Any]) -> dict[str, float]:
    return {
        f"{finding['name']}/{part}": number
        for finding in probed["findings"]
        for part, number in (finding["estimate"] or {}).items()
    }
