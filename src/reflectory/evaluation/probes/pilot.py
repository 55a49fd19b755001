"""A pilot: an arm's own phases, shortened, in the one training loop. Its weights are not kept."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from torch import Tensor

from reflectory.engine.loading.lora import with_adapter_off
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import FLOPS, TOKEN_COSTS
from reflectory.methods.arms import Arm
from reflectory.training.checkpoints import Checkpoints, Progress
from reflectory.training.objective import Phase, Setup
from reflectory.training.schedule import PlannedPhase
from reflectory.training.settings import Checkpointing, Compute, Training
from reflectory.training.trainer import Trainer

History = Sequence[dict[str, float]]

# Rounding up to whole steps and prompts may take this many times the share that was meant.
MOST_ROUNDING = 1.5


class _Unsaved(Checkpoints):
    """A pilot is never resumed, so it stores only the weights that its phases hand each other."""

    def store(self, progress: Progress, role: str, tensors: dict[str, Any]) -> None:
        if role not in ("weights", "optimiser", "snapshot"):
            super().store(progress, role, tensors)

    def commit(self, progress: Progress) -> None:
        pass


def shortened(training: Training, steps: int | None, share: float, most_steps: int) -> Training:
    """About `share` of a phase of so many steps, or of its budget if only that ends it.

    Schedules run their whole course in the fewer steps. The batch shrinks only where the share
    does not come to a step.
    """
    wanted, prompts = share * steps if steps else most_steps, training.prompts_per_step
    if wanted < 0.75:
        prompts = max(round(wanted * prompts), 1)
    own_steps = min(max(round(wanted), 1), most_steps)
    changes = {
        "steps": own_steps,
        "epochs": None,
        "prompts_per_step": prompts,
        "updates_per_step": min(training.updates_per_step, prompts),
        "warmup_steps": min(training.warmup_steps, math.ceil(own_steps / 2)),
        "flop_budget": training.flop_budget and training.flop_budget * share,
        "token_budget": training.token_budget and math.ceil(training.token_budget * share),
        "keep_every_steps": None,
        "rollouts_ahead": False,
    }
    return training.model_copy(update=changes)


def steps_of(phase: Phase, setup: Setup) -> int | None:
    """An epoch is a pass over what the phase's objective trains on, so that may be built."""
    if phase.training.steps or not phase.training.epochs:
        return phase.training.steps
    saved = dict.fromkeys(phase.slots.reads, setup.policy)
    return phase.training.most_steps(len(phase.build(replace(setup, saved_weights=saved)).problems))


@dataclass
class Pilot:
    arm: Arm
    setup: Setup  # its policy is trained in place
    phases: list[Phase]  # the arm's
    steps: list[int | None]  # the most that each of those takes
    short: list[Training]
    history: list[History] = field(default_factory=list)  # of each phase
    reach: float = 1  # how many times further than the policy the whole arm would go
    _at_start: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def planned(cls, arm: Arm, setup: Setup, share: float, most_steps: int) -> Self | None:
        """None if the arm is too short to have so small a share."""
        phases = arm.expanded_phases(len(setup.problems))
        steps = [steps_of(phase, setup) for phase in phases]
        pairs = zip(phases, steps, strict=True)
        short = [shortened(phase.training, own, share, most_steps) for phase, own in pairs]
        pilot = cls(arm, setup, phases, steps, short)
        prompts = sum(training.steps * training.prompts_per_step for training in short)
        return pilot if prompts <= MOST_ROUNDING * share * pilot.arms_prompts else None

    @property
    def arms_prompts(self) -> float:
        pairs = zip(self.phases, self.steps, strict=True)
        return sum(phase.training.prompts_per_step * (own or math.inf) for phase, own in pairs)

    @property
    def policy(self) -> LanguageModel:
        return self.setup.policy

    @property
    def has_learnt(self) -> bool:
        """Whether any step had a reply with a gradient."""
        return any(row.get("tokens/trained") for rows in self.history for row in rows)

    @property
    def had_untied_groups(self) -> bool:
        """Whether the grader told two replies to one prompt apart, in the last phase."""
        return any(row.get("tied_groups", 1) < 1 for row in self.history[-1])

    @property
    def updates(self) -> int:
        pairs = zip(self.short, self.history, strict=True)
        return sum(training.updates_per_step * len(rows) for training, rows in pairs)

    @property
    def has_sampled(self) -> bool:
        return any(row.get("tokens/sampled") for rows in self.history for row in rows)

    def train(self, seed: int) -> None:
        """In this process alone, whatever the arm's `compute` and the back end."""
        self._at_start = {name: own.detach().to("cpu", copy=True) for name, own in self._weights()}
        pairs = zip(self.phases, self.short, strict=True)
        phases = [Phase(p.method, p.build, short, p.slots, p.stream) for p, short in pairs]
        own = self.arm.compute.model_dump(include={"activation_checkpointing", "frozen_views"})
        with TemporaryDirectory(prefix="pilot-") as folder:
            result = Trainer(
                self.policy,
                phases,
                self.setup.problems,
                self.setup.resources,
                seed,
                _Unsaved(Path(folder)),
                Checkpointing(finished_gb=0),
                compute=Compute(**own),
                left_out=self.setup.left_out,
            ).run()
        rows = iter(result.history)
        self.history = [[next(rows) for _ in range(steps)] for steps in result.phase_steps]
        self.reach = max(self._arms_distance() / self._distance(), 1)

    @contextmanager
    def extrapolated(self) -> Iterator[None]:
        """With the weights where the arm's would end, if they went on in a straight line."""
        self._scale_change(self.reach)
        yield
        self._scale_change(1 / self.reach)

    @torch.no_grad()
    def _scale_change(self, factor: float) -> None:
        for name, weight in self._weights():
            weight.lerp_(self._at_start[name].to(weight.device), 1 - factor)

    def arms_flops(self) -> float:
        """What one run of the whole arm would cost, at the pilot's cost for each prompt."""
        return sum(steps * flops for steps, flops in self._arms_phases())

    def flops_of_a_prompt(self) -> float:
        """In the last phase."""
        return self._arms_phases()[-1][1] / self.phases[-1].training.prompts_per_step

    def _arms_phases(self) -> list[tuple[float, float]]:
        """The steps of each, as far as its budget lasts, and the FLOP of one step."""
        found: list[tuple[float, float]] = []
        for phase, most, short, rows in zip(
            self.phases, self.steps, self.short, self.history, strict=True
        ):
            training, spent = phase.training, [row for row in rows if row.get(FLOPS)] or [{}]
            batches = training.prompts_per_step / short.prompts_per_step
            flops = batches * fmean(row.get(FLOPS, 0) for row in spent)
            steps, budget = float(most or math.inf), training.flop_budget
            if isinstance(phase, PlannedPhase) and phase.budget_share:
                budget = phase.budget_share.after([n * each for n, each in found], phase.method)
            if budget:
                steps = min(steps, budget / flops if flops else len(rows))
            if training.token_budget and most:
                steps = _within_token_budget(training, most, spent, batches)
            found.append((steps, flops))
        return found

    def _distance(self) -> float:
        """AdamW moves a weight by about the learning rate in each update."""
        pairs = zip(self.short, self.history, strict=True)
        rates = (
            row.get("learning_rate", 0) * t.updates_per_step for t, own in pairs for row in own
        )
        return sum(rates)

    def _arms_distance(self) -> float:
        distance = 0.0
        for phase, (steps, _) in zip(self.phases, self._arms_phases(), strict=True):
            whole = phase.training.model_copy(update={"steps": math.ceil(steps)})
            distance += whole.updates_per_step * sum(
                map(whole.learning_rate_at, range(whole.steps))
            )
        return distance

    def _weights(self) -> list[tuple[str, Tensor]]:
        return [(n, own) for n, own in self.policy.network.named_parameters() if own.requires_grad]


def _within_token_budget(training: Training, most: int, rows: History, batches: float) -> int:
    """The steps that it lasts for, if each costs `batches` times the mean of these."""
    each = {name: batches * fmean(row.get(name, 0) for row in rows) for name in TOKEN_COSTS}

    def is_spent(steps: int) -> bool:
        return training.has_spent_budget([{name: steps * cost for name, cost in each.items()}])

    return bisect_left(range(most), True, key=is_spent)


def frozen_start(arm: Arm, policy: LanguageModel, resources: Resources) -> LanguageModel:
    """With an adapter it shares the policy's weights, so that the model is in memory once."""
    if policy.adapter:
        resources.provide(arm.start, with_adapter_off(policy))
    placement, resources.placement = resources.placement, "with_policy"  # it writes replies
    start = resources.model(arm.start)
    resources.placement = placement
    return start
