"""A run's length: planning its phases, and telling whether a checkpoint fits another length.

Batches and seeds derive from the step's number, so the first steps of a long run are those of a
short one, unless something has read `training.steps`: a decaying learning rate does, and so does
a method that changes course part of the way through. Methods get a `Training` that notices such
a read, so none has to declare it, and a user's own method is as safe as a built-in one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import PrivateAttr

from reflectory.engine import distributed
from reflectory.engine.spending import FLOPS
from reflectory.training.budgets import BudgetShare, steps_within
from reflectory.training.checkpoints import PhaseRecord, Progress
from reflectory.training.objective import Phase
from reflectory.training.settings import Training

BEGUN_EARLIER = "an older version of Reflectory began it"
NEEDS_STEPS = (
    "this method plans its phases from the number of steps, so give `steps` or `epochs` beside "
    "`flop_budget`"
)


@dataclass
class LengthWatch:
    was_read: bool = False

    def was_read_anywhere(self) -> bool:
        return any(distributed.all_gather_object(self.was_read))

    def over(self, training: Training) -> Training:
        """A copy of `training` that tells this watch when its length is read."""
        watched = _WatchedTraining.model_construct(training.model_fields_set, **dict(training))
        watched._watch = self
        return watched


class _WatchedTraining(Training):
    _watch: LengthWatch = PrivateAttr(default_factory=LengthWatch)

    def __getattribute__(self, name: str) -> Any:
        if name in ("steps", "epochs", "flop_budget", "__dict__"):  # the last is read by a dump
            self._watch.was_read = True
        if (value := super().__getattribute__(name)) is None and name == "steps":
            raise ValueError(NEEDS_STEPS)
        return value

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copying reveals nothing, and the copy is watched too."""
        own_length = {"epochs": None, "flop_budget": None} if "steps" in (update or {}) else {}
        changed = _unwatched(self).model_copy(update={**own_length, **(update or {})})
        return self._watch.over(changed)  # type: ignore[return-value]


def _unwatched(training: Training) -> Training:
    fields = object.__getattribute__(training, "__dict__")
    return Training.model_construct(training.model_fields_set, **fields)


@dataclass(frozen=True, kw_only=True)
class PlannedPhase(Phase):
    planned_steps: int | None  # of the training that its method made phases from
    planning: LengthWatch  # over that training, which the phase's `build` may still hold
    budget_share: BudgetShare | None  # of that training's `flop_budget`


def plan_phases(
    phases_of: Callable[[Training], list[Phase]], training: Training, problem_count: int
) -> list[Phase]:
    """A method's phases, in a form that lets the run be extended.

    An epoch is a pass over what the phase's objective trains on, which is known once it begins.
    Only a method that needs the steps beforehand gets them from `problem_count`.
    """
    watch, steps = LengthWatch(), training.most_steps(problem_count)
    phases = phases_of(watch.over(training.model_copy(update={"steps": steps})))
    planned: list[Phase] = []
    for phase, share in zip(phases, _budget_shares(phases, training.flop_budget), strict=True):
        own = _unwatched(phase.training)
        if own.epochs and not watch.was_read:
            own = own.model_copy(update={"steps": None})
        fields = vars(replace(phase, training=own))
        planned.append(
            PlannedPhase(**fields, planned_steps=steps, planning=watch, budget_share=share)
        )
    return planned


def _budget_shares(phases: Sequence[Phase], whole: float | None) -> Iterator[BudgetShare | None]:
    """Phases that were made from the method's `training` divide what the others leave them."""
    claims = [
        (isinstance(phase.training, _WatchedTraining) and _unwatched(phase.training).flop_budget)
        or 0
        for phase in phases
    ]
    for place, claim in enumerate(claims):
        if whole and claim:
            yield BudgetShare(whole, place, claim / sum(claims[place:]), not any(claims[:place]))
        else:
            yield None


def _lengths(
    saved: Progress, phases: Sequence[Phase]
) -> Iterator[tuple[int, list[float | None] | None]]:
    """The `steps` and `limits` that the record of each begun phase has in a run of these phases."""
    costs = [row.get(FLOPS, 0) for row in saved.history]  # from this phase's first step on
    earlier: list[float] = []  # the cost of each phase before it
    for record, phase in zip(saved.phases, phases, strict=False):
        most, budget = phase.training.most_steps(record["problems"]), phase.training.flop_budget
        if isinstance(phase, PlannedPhase) and phase.budget_share:
            budget = phase.budget_share.after(earlier, phase.method)
        steps = most or 0
        if budget is not None:
            steps = steps_within(budget, most, costs)
        yield steps, None if budget is None else [budget, most]
        earlier.append(sum(costs[:steps]))
        costs = costs[steps:]


def new_record(phase: Phase, problem_count: int) -> PhaseRecord:
    tied_by = None
    if not isinstance(phase, PlannedPhase):
        tied_by = "its phases were not made by `plan_phases`"
    elif phase.slots.kept_as or phase.slots.ends_as_mean_of:
        tied_by = f"{phase.method} sets its weights aside when a phase ends"
    steps = phase.training.in_steps(problem_count).steps
    return PhaseRecord(steps=steps, problems=problem_count, cut_from=None, tied_by=tied_by)


def note_reads(record: PhaseRecord, phase: Phase, stepping: LengthWatch) -> None:
    """Write down whether any process has read the length, in planning or in the steps so far."""
    if isinstance(phase, PlannedPhase) and phase.planning.was_read_anywhere():
        record["cut_from"] = phase.planned_steps
    if stepping.was_read_anywhere() and not record["tied_by"]:
        reader = phase.method if phase.training.decay == "none" else "the learning rate's decay"
        record["tied_by"] = f"{reader} depends on the total number of steps"


def why_not_extendable(record: PhaseRecord, phase: Phase) -> str | None:
    cut = f"{phase.method} plans its phases from the total number of steps"
    return cut if record["cut_from"] else record["tied_by"]


def objection_to(saved: Progress, phases: Sequence[Phase]) -> str | None:
    """Why a run of these phases would not have reached this checkpoint, or None if it would."""
    if len(saved.phases) > len(phases):
        return "the phases have changed"
    if any(p.training.flop_budget for p in phases) and any(FLOPS not in r for r in saved.history):
        return BEGUN_EARLIER
    done, lengths = saved.step, _lengths(saved, phases)
    for record, phase, (steps, limits) in zip(saved.phases, phases, lengths, strict=False):
        planned_steps = phase.planned_steps if isinstance(phase, PlannedPhase) else None
        if record["cut_from"] not in (None, planned_steps):
            return why_not_extendable(record, phase)
        if steps != record["steps"] or (limits != record.get("limits") and record["tied_by"]):
            if record is not saved.phases[-1]:
                return "the length of an earlier phase has changed"
            return "the run is shorter than that" if steps < done else record["tied_by"]
        done -= steps
    return None


def update_records(saved: Progress, phases: Sequence[Phase]) -> None:
    """Give a run's records the lengths of these phases, as far as its history tells them."""
    for record, length in zip(saved.phases, _lengths(saved, phases), strict=False):
        record["steps"], record["limits"] = length
    # A stored checkpoint need not have records. Then nothing is known of what its steps read.
    while sum(record["steps"] for record in saved.phases) < saved.step:
        record = new_record(phases[len(saved.phases)], 0)
        record["tied_by"] = BEGUN_EARLIER
        saved.phases.append(record)
