"""Weights that a run sets aside by name: for phases that take turns, as its best, or to resume."""

from dataclasses import dataclass
from typing import Any

import torch

from reflectory.training.checkpoints import Checkpoints, Progress
from reflectory.training.learner import Learner
from reflectory.training.objective import WeightSlots

ROLLOUTS = "rollouts"


@dataclass(frozen=True)
class SavedWeights:
    """They are files among the checkpoints, so they take no memory and survive a restart."""

    learner: Learner
    checkpoints: Checkpoints
    state: Progress

    def store(self, name: str) -> None:
        self.checkpoints.store(self.state, name, self.learner.weights())
        self.checkpoints.prune(self.state)

    def restore(self, name: str) -> None:
        self.learner.load_weights(self.checkpoints.load(self.state, name))

    def begin_phase(self, slots: WeightSlots) -> None:
        if slots.start_kept_as:
            self.store(slots.start_kept_as)
        if slots.starts_from:
            self.restore(slots.starts_from)
        if self.state.step:
            self.store("phase_start")

    def end_phase(self, slots: WeightSlots) -> None:
        if slots.kept_as:
            self.store(slots.kept_as)
        if parts := [self.checkpoints.load(self.state, name) for name in slots.ends_as_mean_of]:
            means = {name: torch.stack([p[name] for p in parts]).mean(0) for name in parts[0]}
            self.learner.load_weights(means)

    def save_checkpoint(self, with_optimizer: bool, rollouts: dict[str, Any] | None) -> None:
        """`rollouts` are those that were made ahead for the next step."""
        self.state.tensors.pop(ROLLOUTS, None)
        if rollouts:
            self.checkpoints.store(self.state, ROLLOUTS, rollouts)
        self.checkpoints.store(self.state, "weights", self.learner.weights())
        self.state.tensors.pop("optimiser", None)
        if with_optimizer:
            self.checkpoints.store(self.state, "optimiser", self.learner.optimizer_state())
        self.checkpoints.commit(self.state)

    def rollouts(self) -> dict[str, Any] | None:
        is_stored = ROLLOUTS in self.state.tensors
        return self.checkpoints.load(self.state, ROLLOUTS) if is_stored else None

    def load_checkpoint(self) -> None:
        self.restore("weights")
        self.learner.load_optimizer_state(self.checkpoints.load(self.state, "optimiser"))
