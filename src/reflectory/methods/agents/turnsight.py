from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from reflectory.engine.scorer import View
from reflectory.engine.trajectory import HINDSIGHT, Trajectory
from reflectory.methods.base import REINFORCING, Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Batch, logprobs_under, mean_within, turn_of_each_position
from reflectory.training.losses.advantages import STD_EPSILON, Advantage
from reflectory.training.objective import Setup
from reflectory.training.settings import UnitInterval

DEPTHS = (1, 2, 3)


class Turnsight(Grpo):
    """GRPO, with each turn weighted by how the start would judge it on seeing what came of it."""

    paper: ClassVar[str] = "arXiv:2608.04007"
    offers: ClassVar[frozenset[Hook]] = REINFORCING

    name: str = "turnsight"
    prompt: Annotated[str, with_placeholders("question", "hindsight")] = (
        "{question}\n\nThese steps come later, with their results:\n{hindsight}"
    )
    """With `{question}` and `{hindsight}`."""
    mix: UnitInterval = 0.5
    """The paper's lambda."""
    strength: UnitInterval = 0.5
    """The paper's epsilon."""

    def advantage(self, setup: Setup) -> Advantage:
        return WeighedByTurn(self, super().advantage(setup), View(setup.start, HINDSIGHT))


@dataclass(frozen=True)
class WeighedByTurn:
    settings: Turnsight
    base: Advantage
    judge: View

    def __call__(self, batch: Batch) -> Tensor:
        advantages, turns = self.base(batch), turn_of_each_position(batch)
        if not (self.settings.mix and advantages.any()):
            return advantages
        gaps = torch.stack([mean_within(turns, self._gaps(batch, depth)) for depth in DEPTHS])
        groups = batch.spread([t.request.group for t in batch.trajectories])
        centred = (chosen := agreed(gaps)) - mean_within(groups, chosen)
        standard = centred / (mean_within(groups, centred**2).sqrt() + STD_EPSILON)
        weights = 1 + self.settings.strength * (advantages.sign() * standard).tanh()
        batch.step.log("hindsight_gap", chosen.mean().item())
        return advantages * (1 - self.settings.mix + self.settings.mix * weights)

    def _gaps(self, batch: Batch, depth: int) -> Tensor:
        told = [self._told(t, turn, depth) for t in batch.trajectories for turn in t.trained_turns]
        return logprobs_under(self.judge, batch.step, told) - batch.sampler_logprobs

    def _told(self, episode: Trajectory, turn: int, depth: int) -> Trajectory:
        later = transcript(episode.dialogue[2 * turn : 2 * (turn + depth)]) or episode.text
        request, wording = episode.request, self.settings.prompt
        context = in_context(wording, "hindsight", later, question=request.problem.question)
        return replace(episode.only_turn(turn), request=request.showing(HINDSIGHT, context))


def agreed(gaps: Tensor) -> Tensor:
    """[depths, positions] -> [positions]: the largest gap of the sign that most depths have."""
    mostly_up = 2 * (gaps >= 0).sum(0) > len(gaps)
    return torch.where(mostly_up, gaps.amax(0), gaps.amin(0))
