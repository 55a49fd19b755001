"""Validating the policy during training, and choosing the weights that become the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.model import LanguageModel
from reflectory.progress import note
from reflectory.tasks.graders.dispatch import have_open_measure
from reflectory.tasks.measures import SCORE, Measure, measure_of, needs_score, parts_of
from reflectory.tasks.problems import Attempt, Problem
from reflectory.training.batch import Step
from reflectory.training.ranking import Ranking, are_ranked
from reflectory.training.saved_weights import SavedWeights
from reflectory.training.settings import Validation

TRUNCATED, AT_START = "validation/truncated", "validation/at_start"


@dataclass
class Validator:
    settings: Validation
    problems: Sequence[Problem]
    max_new_tokens: int
    saved: SavedWeights
    policy: LanguageModel  # which still has the weights of the run's start

    def __post_init__(self) -> None:
        self._ranking = Ranking(self.problems) if are_ranked(self.problems) else None
        self._at_start = self._ranking.logprobs(self.policy, "Validating") if self._ranking else {}

    def before_run(self, step: Step) -> None:
        """A curve of validations begins with the starting model, which is never kept as best."""
        if self.settings.every_steps:
            attempts = self._attempts(step)
            step.log(AT_START, *measure_of(attempts).values(attempts))

    def after_step(self, step: Step, model_is_kept: bool) -> None:
        state, every = self.saved.state, self.settings.every_steps
        is_due = model_is_kept or (every and state.step % every == 0)
        if is_due and self._is_best(attempts := self._validate(step)):
            state.best_step = state.step
            marks = {"marks": _marks(attempts, measure_of(attempts))}
            marks["scores"] = _marks(attempts, SCORE)
            self.saved.checkpoints.store(state, "best_marks", marks)
            self.saved.store("best")

    def after_run(self, step: Step) -> int:
        """Leave the chosen weights in the policy, and return their step.

        A longer run might not validate here, so this comes after the last checkpoint.
        """
        state = self.saved.state
        last_is_best = TRUNCATED not in state.history[-1] and self._is_best(self._validate(step))
        if last_is_best or state.best_step is None:
            return state.step
        self.saved.restore("best")
        return state.best_step

    def _validate(self, step: Step) -> list[Attempt]:
        """Add to the last step's metrics."""
        attempts = self._attempts(step)
        measure = measure_of(attempts)
        shown = SCORE if self._needs_score(attempts) else measure
        for one in (*dict.fromkeys([measure, shown]), *parts_of(attempts).values()):
            step.log(f"validation/{one.name}", *one.values(attempts))
        step.log(TRUNCATED, *(attempt.truncated for attempt in attempts))
        state = self.saved.state
        state.history[-1] |= step.metrics()
        if measure.values(attempts) and not distributed.local_rank():
            note(f"Step {state.step}: validation {shown.title} {shown.level(shown.mean(attempts))}")
        return attempts

    def _attempts(self, step: Step) -> list[Attempt]:
        if ranking := self._ranking:
            return ranking.attempts(ranking.logprobs(step.policy, "Validating"), self._at_start)
        sampling = Sampling(
            temperature=0, max_new_tokens=self.max_new_tokens, batch_rows=step.training.batch_rows
        )
        step.generator.sync_weights(step.policy)
        return attempt_problems(step.generator, self.problems, sampling, 0, "Validating")

    def _is_best(self, attempts: Sequence[Attempt]) -> bool:
        """On the problems that were graded both times, so that a fault favours neither step."""
        state, marks = self.saved.state, _marks(attempts, measure_of(attempts))
        if self.settings.keep != "best" or marks.isnan().all():
            return False
        if state.best_step is None:
            return True
        if "best_marks" not in state.tensors:  # a stored checkpoint need not have them
            best = state.history[state.best_step - 1]["validation/accuracy"]
            return float(marks.nanmean()) >= best
        stored = self.saved.checkpoints.load(state, "best_marks")
        if self._needs_score(attempts):
            return float((_marks(attempts, SCORE) - stored["scores"]).nansum()) >= 0
        return float((marks - stored["marks"]).nansum()) >= 0

    def _needs_score(self, attempts: Sequence[Attempt]) -> bool:
        return not self._ranking and have_open_measure(self.problems) and needs_score(attempts)


def _marks(attempts: Sequence[Attempt], measure: Measure) -> Tensor:
    """[problems]: each one's value, or NaN."""
    marks = [nan if value is None else value for value in map(measure.of, attempts)]
    return torch.tensor(marks, dtype=torch.float64)
