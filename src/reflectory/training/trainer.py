"""The one training loop. It knows phases, steps and checkpoints, and no method."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import filterfalse
from math import isnan, nan
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.loading.lora import with_adapter_off
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.progress import note, progress
from reflectory.seeding import derive_seed
from reflectory.storage import write_json
from reflectory.tasks.grading.faults import WATCHES, require_most_graded
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Step
from reflectory.training.checkpoints import Checkpoints, Progress
from reflectory.training.diagnostics import require_steady_loss
from reflectory.training.learner import Learner
from reflectory.training.objective import Objective, Phase, Setup, Snapshot, WeightSlots
from reflectory.training.settings import Checkpointing, Compute, Validation
from reflectory.training.step import take_step

ACCURACY = "validation/accuracy"


def make_learner(policy: LanguageModel, compute: Compute) -> Learner:
    if compute.strategy == "ddp":
        return Learner(policy, compute.activation_checkpointing)
    from reflectory.training.sharding import ShardedLearner  # FSDP is slow to import

    return ShardedLearner(policy, compute.activation_checkpointing)


@dataclass(frozen=True)
class TrainingResult:
    history: list[dict[str, float]]
    resumed_from: int
    kept_step: int
    specimens: list[dict[str, Any]]


@dataclass
class Trainer:
    """Trains `policy` in place. Steps are counted across phases."""

    policy: LanguageModel
    phases: Sequence[Phase]
    problems: Sequence[Problem]
    resources: Resources
    seed: int
    checkpoints: Checkpoints
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    validation: Validation | None = None
    validation_problems: Sequence[Problem] = ()
    on_step: Callable[[list[dict[str, float]]], None] = lambda history: None
    compute: Compute = field(default_factory=Compute)
    left_out: frozenset[str] = frozenset()
    generator: Generator | None = None  # by default, the policy generates in this process

    def run(self) -> TrainingResult:
        WATCHES.clear()
        self._learner = make_learner(self.policy, self.compute)
        self.resources.placement = self.compute.frozen_views
        state = self.checkpoints.latest()
        resumed_from = state.step
        if resumed_from:
            note(f"Resuming from step {resumed_from}.")
        first = 0
        with _noting_termination() as terminated:
            for index, phase in enumerate(self.phases):
                if state.step < first + phase.training.steps:
                    objective = self._begin_phase(phase, first, state, state.step == resumed_from)
                    self._run_phase(index, first, state, objective, terminated)
                    del objective, self._learner.optimizer  # to make room for the next phase's
                    self.resources.release_models()
                first += phase.training.steps
        distributed.run_on_every_rank(require_most_graded)
        if state.best_step is not None:
            self._restore(state, "best")
        elif resumed_from == state.step > 0:
            self._restore(state, "weights")
        self._learner.finish()
        return TrainingResult(
            state.history, resumed_from, state.best_step or state.step, state.specimens
        )

    def _run_phase(
        self,
        index: int,
        first: int,
        state: Progress,
        objective: Objective,
        terminated: threading.Event,
    ) -> None:
        phase, training = self.phases[index], self.phases[index].training
        seed, saved_at = derive_seed(self.seed, phase.stream or index), time.monotonic()
        with progress(f"Training {phase.method}", training.steps, state.step - first) as advance:
            for number in range(state.step - first, training.steps):
                shown: Any = [] if number in (0, training.steps // 2) else None
                step = Step(
                    number,
                    seed,
                    self.policy,
                    training,
                    state.memory,
                    specimens=shown,
                    own_generator=self.generator,
                )
                with _logging_cost(step):
                    if objective.snapshot and number % objective.snapshot.every == 0:
                        self._renew(objective.snapshot, state)
                    if not training.has_spent_budget(state.history[first:]):
                        with self._learner.reusing_activations():
                            take_step(objective, step, self._learner)
                        require_steady_loss(step, state.history[first:])
                    if number == training.steps - 1:
                        self._save_to_slots(phase.slots, state)
                marks = self._validate(step, state.step + 1)  # it is no part of training's cost
                state.history.append(step.metrics())
                state.specimens += [{"step": state.step, **one} for one in step.specimens or ()]
                self._keep_if_best(state, marks)
                self.on_step(state.history)
                advance(1)

                # Signals and clocks differ between processes, and all must do the same.
                stopping = any(distributed.all_gather_object(terminated.is_set()))
                if stopping or any(
                    distributed.all_gather_object(self._checkpoint_is_due(state.step, saved_at))
                ):
                    self.checkpoints.store(state, "weights", self._learner.weights())
                    self.checkpoints.store(state, "optimiser", self._learner.optimizer_state())
                    self.checkpoints.commit(state)
                    saved_at = time.monotonic()
                if stopping:
                    raise ReflectoryError(
                        f"Stopped on request, with step {state.step} saved. Run again to resume."
                    )

    def _begin_phase(self, phase: Phase, first: int, state: Progress, resuming: bool) -> Objective:
        # An objective may freeze a copy of the policy, so it is built on the phase's first weights.
        midway, saved_weights = state.step > first, {}
        if not midway:
            self._choose_first_weights(phase.slots, state, resuming)
        for name in phase.slots.reads:
            self._restore(state, name)
            saved_weights[name] = self.resources.snapshot(self.policy)
        if first and (midway or saved_weights):
            self._restore(state, "phase_start")
        start_name = None if first else self._name_of_start()
        setup = Setup(
            self.policy, self.problems, self.resources, start_name, saved_weights, self.left_out
        )
        objective = phase.build(setup)
        self._learner.begin_phase(phase.training)
        if midway and objective.snapshot:
            self._restore(state, "snapshot")
            objective.snapshot.renew()
        if midway:
            self._restore(state, "weights")
            self._learner.load_optimizer_state(self.checkpoints.load(state, "optimiser"))
        else:
            state.memory = {}
        return objective

    def _choose_first_weights(self, slots: WeightSlots, state: Progress, resuming: bool) -> None:
        if resuming and state.step:
            self._restore(state, "weights")
        if slots.start_kept_as:
            self._store(state, slots.start_kept_as)
        if slots.starts_from:
            self._restore(state, slots.starts_from)
        if state.step:
            self._store(state, "phase_start")

    def _save_to_slots(self, slots: WeightSlots, state: Progress) -> None:
        if slots.kept_as:
            self._store(state, slots.kept_as)
        if parts := [self.checkpoints.load(state, name) for name in slots.ends_as_mean_of]:
            means = {name: torch.stack([p[name] for p in parts]).mean(0) for name in parts[0]}
            self._learner.load_weights(means)

    def _store(self, state: Progress, role: str) -> None:
        self.checkpoints.store(state, role, self._learner.weights())
        self.checkpoints.prune(state)

    def _renew(self, snapshot: Snapshot, state: Progress) -> None:
        snapshot.renew()
        self._store(state, "snapshot")

    def _name_of_start(self) -> str | None:
        if self.policy.name not in self.resources.folders:
            return None
        if self.policy.adapter:
            self.resources.provide(self.policy.name, with_adapter_off(self.policy))
        return self.policy.name

    def _restore(self, state: Progress, role: str) -> None:
        self._learner.load_weights(self.checkpoints.load(state, role))

    def _checkpoint_is_due(self, step: int, saved_at: float) -> bool:
        every = self.checkpointing.every_steps
        overdue = time.monotonic() - saved_at > 60 * self.checkpointing.every_minutes
        return step < self._total_steps and (overdue or bool(every and step % every == 0))

    @property
    def _total_steps(self) -> int:
        return sum(phase.training.steps for phase in self.phases)

    def _validate(self, step: Step, steps_done: int) -> Tensor | None:
        """[problems]: 1 if right, 0 if wrong, and NaN if it could not be graded."""
        if self.validation is None:
            return None
        if (
            steps_done % (self.validation.every_steps or self._total_steps)
            and steps_done < self._total_steps
        ):
            return None
        sampling = Sampling(
            temperature=0,
            max_new_tokens=self.validation.max_new_tokens
            or self.phases[-1].training.max_new_tokens,
            batch_rows=step.training.batch_rows,
        )
        step.generator.sync_weights(self.policy)
        attempts = attempt_problems(
            step.generator, self.validation_problems, sampling, 0, "Validating"
        )
        marks = [nan if one.grading_fault else float(bool(one.correct)) for one in attempts]
        step.log(ACCURACY, *filterfalse(isnan, marks))
        step.log("validation/truncated", *(attempt.truncated for attempt in attempts))
        if (accuracy := step.metrics().get(ACCURACY)) is None:
            return None
        note(f"Step {steps_done}: validation accuracy {accuracy:.1%}")
        return torch.tensor(marks)

    def _keep_if_best(self, state: Progress, marks: Tensor | None) -> None:
        if marks is None or self.validation is None or self.validation.keep != "best":
            return
        if self._lead_over_best(state, marks) >= 0:
            state.best_step = state.step
            self.checkpoints.store(state, "best_marks", {"marks": marks})
            self._store(state, "best")

    def _lead_over_best(self, state: Progress, marks: Tensor) -> float:
        """On the problems that were graded both times, so that a fault favours neither step."""
        if state.best_step is None:
            return 0
        if "best_marks" not in state.tensors:  # a stored checkpoint need not have them
            return state.history[-1][ACCURACY] - state.history[state.best_step - 1][ACCURACY]
        return float((marks - self.checkpoints.load(state, "best_marks")["marks"]).nansum())


@contextmanager
def _logging_cost(step: Step) -> Iterator[None]:
    started, spent = time.monotonic(), TOKENS_SPENT.copy()
    yield
    step.log("seconds", time.monotonic() - started)
    for kind, count in (TOKENS_SPENT - spent).items():
        step.log(f"tokens/{kind}", count)


@contextmanager
def _noting_termination() -> Iterator[threading.Event]:
    """Turn SIGTERM into a flag, so that the step in hand is finished and saved."""
    terminated = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield terminated
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, previous)


def train_and_save(trainer: Trainer, folder: Path, merge: bool = True) -> TrainingResult:
    outcome = trainer.run()
    distributed.once_per_machine(lambda: save_model(trainer.policy, folder, merge))
    # Timings stay out of the folder, so that equal training gives equal files.
    history = [{k: v for k, v in row.items() if k != "seconds"} for row in outcome.history]
    description = {
        "start": trainer.policy.name,
        "seed": trainer.seed,
        "phases": [{"method": p.method, "steps": p.training.steps} for p in trainer.phases],
        "resumed_from": outcome.resumed_from,
        "kept_step": outcome.kept_step,
        "history": history,
    }
    distributed.once_per_machine(lambda: write_json(folder / "training.json", description))
    return outcome
