"""The one training loop. It knows phases, steps and checkpoints, and no method."""

import operator
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from reflectory.engine import distributed
from reflectory.engine.generation.generator import Generator
from reflectory.engine.loading.lora import with_adapter_off
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import FLOPS, SPENT
from reflectory.progress import note
from reflectory.seeding import derive_seed
from reflectory.storage import write_json
from reflectory.tasks.graders.functions import at_step
from reflectory.tasks.grading.faults import WATCHES, require_most_graded
from reflectory.tasks.problems import Problem
from reflectory.training import schedule
from reflectory.training.ahead import Ahead, Waiting
from reflectory.training.batch import Step
from reflectory.training.checkpoints import CHECKPOINT_BYTES, Checkpoints
from reflectory.training.console import showing_steps
from reflectory.training.finished_runs import OVER_THE_LIMIT
from reflectory.training.interrupts import StopRequest, deferring_stops, stop
from reflectory.training.kept_models import keep_model, kept_folder, link_models
from reflectory.training.learner import Learner
from reflectory.training.objective import Objective, Phase, Setup
from reflectory.training.replies import MOST_REPLIES, as_reply
from reflectory.training.saved_weights import SavedWeights
from reflectory.training.settings import Checkpointing, Compute, Logging, Validation
from reflectory.training.stability import require_steady_loss
from reflectory.training.step import take_step
from reflectory.training.validation import Validator


def make_learner(policy: LanguageModel, compute: Compute) -> Learner:
    if compute.strategy == "ddp":
        return Learner(policy, compute.activation_checkpointing)
    from reflectory.training.sharding import ShardedLearner  # FSDP is slow to import

    return ShardedLearner(policy, compute.activation_checkpointing)


@dataclass(frozen=True)
class TrainingResult:
    history: list[dict[str, float]]  # each step's metrics, also of earlier attempts
    resumed_from: int  # the step that this attempt began at
    kept_step: int  # the step whose weights are the result
    specimens: list[dict[str, Any]]  # a few rollouts with their signals, for the report
    replies: list[dict[str, Any]]  # those that the console showed
    phase_steps: list[int]
    kept_models: dict[int, Path]  # by step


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
    logging: Logging = field(default_factory=Logging)
    merge_adapter: bool = True  # in the models that are kept along the way

    def run(self) -> TrainingResult:
        """Go on from the checkpoint that fits these phases, or else from the start."""
        self._prepare()
        state = self._state
        with deferring_stops() as stop_request:
            first = 0
            for index, phase in enumerate(self.phases):
                if index == len(state.phases) or state.step < first + state.phases[index]["steps"]:
                    self._train_phase(index, phase, first, stop_request)
                first += state.phases[index]["steps"]
        stop(stop_request.agreed(), state.step)  # one that came while the last step was saved
        kept_step = self._finish() if self.phases else 0
        self._learner.finish()
        return TrainingResult(
            state.history,
            self._resumed_from,
            kept_step,
            state.specimens,
            state.replies,
            [record["steps"] for record in state.phases],
            {step: kept_folder(self.checkpoints.folder, step) for step in state.kept_steps},
        )

    def _train_phase(self, index: int, phase: Phase, first: int, stop_request: StopRequest) -> None:
        """`first` is the number of steps in earlier phases."""
        state, objective = self._state, self._begin_phase(phase, first)
        self._ahead = self._begin_ahead(objective, phase, is_midway=state.step > first)
        record, length_watch = state.phases[index], schedule.LengthWatch()
        seed, total = derive_seed(self.seed, phase.stream or index), self._expected_steps
        with showing_steps(phase.method, state, first, total, self.logging) as show_step:
            while (number := state.step - first) < record["steps"]:  # which a budget may change
                in_steps = phase.training.model_copy(update={"steps": record["steps"]})
                training = length_watch.over(in_steps)
                step = Step(
                    number, seed, self.policy, training, state.memory, own_generator=self.generator
                )
                if self._validator and not state.step:
                    self._validator.before_run(step)
                self._take_step(objective, step, phase, first)
                self._keep_and_validate(step)
                is_last = index == len(self.phases) - 1 and number == record["steps"] - 1
                if not (is_last and self._validator):  # `_finish` reports it, once validated
                    self.on_step(state.history)
                show_step()

                signals = stop_request.agreed()
                if signals or is_last or self._checkpoint_is_due():
                    schedule.note_reads(record, phase, length_watch)
                    self._save_checkpoint(is_last)
                stop(signals, state.step)
        schedule.note_reads(record, phase, length_watch)
        del self._learner.optimizer  # to make room for the next phase's
        self.resources.release_models()

    def _take_step(self, objective: Objective, step: Step, phase: Phase, first: int) -> None:
        state, every = self._state, self.logging.replies_every_steps
        shows_replies = every and (state.step == 0 or (state.step + 1) % every == 0)
        # Steps 0, 1, 2, 4, 8...: the last of them is in the second half, however long the phase.
        for_report = step.number.bit_count() <= 1
        step = replace(step, specimens=[] if shows_replies or for_report else None)
        with _logging_cost(step):
            if objective.snapshot and step.number % objective.snapshot.every == 0:
                objective.snapshot.renew()
                self._saved.store("snapshot")
            if not step.training.has_spent_budget(state.history[first:]):
                step.generator.sync_weights(self.policy)
                overlapping = self._ahead.during(step) if self._ahead else nullcontext(objective)
                progress = at_step(step.number, lambda: step.training.steps)
                with progress, self._learner.reusing_activations(), overlapping as objective:
                    take_step(objective, step, self._learner)
                require_steady_loss(step, state.history[first:])
        if phase.training.flop_budget:
            history = [*state.history, step.metrics()]
            schedule.update_records(replace(state, history=history), self.phases)
        if step.number == state.phases[-1]["steps"] - 1:
            self._saved.end_phase(phase.slots)
        state.history.append(step.metrics())

        samples = [{"step": state.step, **sample} for sample in step.specimens or ()]
        if samples and for_report:  # of this phase, only its first step's samples stay
            state.specimens = [s for s in state.specimens if s["step"] <= first + 1] + samples
        if shows_replies:
            state.replies = [*state.replies, *map(as_reply, samples)][-MOST_REPLIES:]

    def _keep_and_validate(self, step: Step) -> None:
        state, every = self._state, step.training.keep_every_steps
        if is_kept := bool(every and state.step % every == 0):
            folder = kept_folder(self.checkpoints.folder, state.step)
            keep_model(self.policy, folder, self.merge_adapter)
            state.kept_steps.append(state.step)
        if self._validator:
            self._validator.after_step(step, is_kept)

    def _prepare(self) -> None:
        WATCHES.clear()
        self.resources.placement = self.compute.frozen_views
        self._learner = make_learner(self.policy, self.compute)
        self._state = self.checkpoints.resume(
            lambda saved: schedule.objection_to(saved, self.phases)
        )
        schedule.update_records(self._state, self.phases)
        self._saved = SavedWeights(self._learner, self.checkpoints, self._state)
        self._resumed_from, self._saved_at = self._state.step, time.monotonic()
        if self._resumed_from and not distributed.local_rank():
            note(f"Resuming from step {self._resumed_from}.")
        self._validator = None
        if self.validation:
            longest = self.validation.max_new_tokens or self.phases[-1].training.max_new_tokens
            self._validator = Validator(
                self.validation, self.validation_problems, longest, self._saved, self.policy
            )

    def _begin_phase(self, phase: Phase, first: int) -> Objective:
        """An objective may freeze the policy, so it is built on the phase's first weights."""
        state, saved = self._state, self._saved
        is_midway, frozen = state.step > first, {}
        if not is_midway:
            if state.step == self._resumed_from > 0:
                saved.restore("weights")
            saved.begin_phase(phase.slots)
            state.memory = {}
        for name in phase.slots.reads:
            saved.restore(name)
            frozen[name] = self.resources.snapshot(self.policy)
        if first and (is_midway or frozen):
            saved.restore("phase_start")
        start_name = None if first else self._name_of_start()
        objective = phase.build(
            Setup(self.policy, self.problems, self.resources, start_name, frozen, self.left_out)
        )
        self._learner.begin_phase(phase.training)
        if not is_midway:
            state.phases.append(schedule.new_record(phase, len(objective.problems)))
            schedule.update_records(state, self.phases)
            return objective
        if objective.snapshot:
            saved.restore("snapshot")
            objective.snapshot.renew()
        saved.load_checkpoint()
        return objective

    def _begin_ahead(self, objective: Objective, phase: Phase, is_midway: bool) -> Ahead | None:
        if not phase.training.rollouts_ahead:
            return None
        ahead = Ahead.of(objective, phase.method, self.generator)
        if ahead and is_midway and (stored := self._saved.rollouts()):
            ahead.waiting = Waiting.from_stored(stored)
        return ahead

    def _finish(self) -> int:
        """Leave the result's weights in the policy, and return their step."""
        state, phase = self._state, self.phases[-1]
        if state.step == self._resumed_from:
            self._saved.restore("weights")
        kept_step = state.step
        if self._validator:
            step = Step(0, self.seed, self.policy, phase.training, own_generator=self.generator)
            kept_step = self._validator.after_run(step)
            distributed.run_on_every_rank(require_most_graded)
            self.on_step(state.history)
        self.checkpoints.finish(state, schedule.why_not_extendable(state.phases[-1], phase))
        return kept_step

    def _save_checkpoint(self, is_last: bool) -> None:
        """The last one holds the optimizer's state only if a longer run could use it."""
        record, may_go_on = self._state.phases[-1], True
        if is_last:
            distributed.run_on_every_rank(require_most_graded)
            record["tied_by"] = record["tied_by"] or self._lack_of_room()
            may_go_on = not schedule.why_not_extendable(record, self.phases[-1])
        waiting = self._ahead.waiting if self._ahead else None
        self._saved.save_checkpoint(may_go_on, waiting.stored() if waiting else None)
        self._saved_at = time.monotonic()

    def _lack_of_room(self) -> str | None:
        size = CHECKPOINT_BYTES * sum(p.numel() for p in self._learner.parameters.values())
        existing = next(filter(Path.exists, self.checkpoints.folder.absolute().parents))
        if any(distributed.all_gather_object(size > 1e9 * self.checkpointing.finished_gb)):
            return OVER_THE_LIMIT
        # The model itself has yet to be written, and must not be lost for the sake of this.
        if any(distributed.all_gather_object(2 * size > shutil.disk_usage(existing).free)):
            return "the disk was too full to keep its state"
        return None

    def _checkpoint_is_due(self) -> bool:
        every, minutes = self.checkpointing.every_steps, self.checkpointing.every_minutes
        is_due = time.monotonic() - self._saved_at > 60 * minutes
        is_due |= bool(every and self._state.step % every == 0)
        return any(distributed.all_gather_object(is_due))  # the processes' clocks differ

    def _expected_steps(self) -> int:
        """Exact, unless there is a budget, or a phase that has yet to begin is in epochs."""
        begun = [record["steps"] for record in self._state.phases]
        later = (p.training.in_steps(len(self.problems)).steps for p in self.phases[len(begun) :])
        return sum(begun) + sum(later)

    def _name_of_start(self) -> str | None:
        if self.policy.name not in self.resources.folders:
            return None
        if self.policy.adapter:
            self.resources.provide(self.policy.name, with_adapter_off(self.policy))
        return self.policy.name


@contextmanager
def _logging_cost(step: Step) -> Iterator[None]:
    before = SPENT.copy()
    with step.timing("seconds"):
        yield
    # A process whose count differed would stop at another step, and the others would wait for it.
    spent = reduce(operator.or_, distributed.all_gather_object(SPENT - before))
    for name, count in {FLOPS: 0, **spent}.items():
        step.log(name, count)


def train_and_save(trainer: Trainer, folder: Path, merge: bool = True) -> TrainingResult:
    result = replace(trainer, merge_adapter=merge).run()
    phases = zip(trainer.phases, result.phase_steps, strict=True)
    description = {
        "start": trainer.policy.name,
        "seed": trainer.seed,
        "phases": [{"method": phase.method, "steps": steps} for phase, steps in phases],
        "resumed_from": result.resumed_from,
        "kept_step": result.kept_step,
        # Timings stay out of the folder, so that equal training gives equal files.
        "history": [
            {name: value for name, value in row.items() if not name.startswith("seconds")}
            for row in result.history
        ],
    }

    def write() -> dict[int, Path]:
        save_model(trainer.policy, folder, merge)
        write_json(folder / "training.json", description)
        return link_models(result.kept_models, folder)

    return replace(result, kept_models=distributed.once_per_machine(write))
