"""How a student compares with what it distils, measured on the way through an update."""

import torch
from torch import Tensor

from reflectory.engine import team
from reflectory.engine.scorer import Distribution
from reflectory.training.signals import Lesson

TOP_K = 16
POSITIONS = 128  # about so many of a batch are looked at, which bounds the cost
NAMES = (
    "overlap",
    "entropy",
    "teacher_entropy",
    "entropy_gap",
    "teacher_reward/right",
    "teacher_reward/wrong",
)


class WarningSigns:
    def __init__(self, lesson: Lesson) -> None:
        batch = lesson.batch
        self.signals = [signal for signal in lesson.signals if signal.teacher]
        self.stride = max(len(batch.rows) // POSITIONS, 1)
        grades = [(t.reward == 1, t.reward not in (1, None)) for t in batch.trajectories]
        # [trajectories, names]: whether its positions count towards each
        self.counted = batch.sampler_logprobs.new_tensor([(1, 1, 1, 1, *own) for own in grades])
        self.rows = batch.rows
        self.totals = self.counted.new_zeros(2, len(NAMES))  # sums, and counts

    @torch.no_grad()
    def look_at(self, policy: Distribution, at: Tensor) -> None:
        if not self.signals or not (chosen := at % self.stride == 0).any():
            return
        ours, at = Distribution(policy.logprobs[chosen], policy.tokens[chosen]), at[chosen]
        counted, entropy = self.counted[self.rows[at]], ours.entropy()
        for signal in self.signals:
            assert signal.teacher
            theirs = signal.teacher(at)
            baseline = signal.baseline(at) if signal.baseline else ours
            reward, their_entropy = theirs.sampled - baseline.sampled, theirs.entropy()
            for known in (view.known for view in (theirs, baseline) if view.known is not None):
                reward *= known[ours.tokens]
            closeness = ours.overlap(theirs, TOP_K), entropy, their_entropy
            found = torch.stack([*closeness, (their_entropy - entropy).abs(), reward, reward], -1)
            self.totals += torch.stack([(found * counted).sum(0), counted.sum(0)])

    def means(self) -> dict[str, float]:
        """Over all processes."""
        sums, counts = team.add_up(self.totals).tolist()
        return {name: s / n for name, s, n in zip(NAMES, sums, counts, strict=True) if n}
