from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.mining.pass_rates import measured_rates
from reflectory.settings import Names
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.objective import Objective, Setup


class UniOpd(Attachment):
    """Balance prompts and outcomes, and make right replies earn more than wrong ones."""

    paper: ClassVar[str] = "arXiv:2605.03677"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | {"rollouts": 16, "clip_high": 0.28}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.WRITTEN_REWARDS, Hook.GRADES, Hook.PROMPTS)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.UNFINISHED,)

    name: str = "uni_opd"
    pass_rates: Annotated[str | None, Names("pass_rates")] = None
    """The student's mined `pass_rates`. Problems of middling rates are then repeated."""
    max_repeats: PositiveInt = 4
    """Of one problem."""
    right_to_wrong: PositiveFloat | None = 1.0
    """The ratio of outcomes that a group is masked towards. Null masks none."""
    margin: NonNegativeFloat | None = 0.4
    """The least lead of right replies in reward: the paper's delta. Null shifts none."""
    margin_of: Literal["mean", "minmax"] = "mean"
    """`minmax` sets the worst right reply against the best wrong one."""
    shifted: Literal["both", "right", "wrong"] = "both"
    """Which replies are shifted to make that lead."""
    mask_beyond: PositiveFloat = 10.0
    """A token with a reward of this size is masked."""

    def problems(self, setup: Setup) -> Sequence[Problem]:
        problems = setup.answered_problems(self.name)
        rates = measured_rates(setup.resources.folder(self.pass_rates)) if self.pass_rates else {}
        sizes = Counter(rates[p.id] for p in problems if p.id in rates)
        further: list[Problem] = []
        for rate in (rate for rate in sizes if 0 < rate < 1):
            bucket = [p for p in problems if rates.get(p.id) == rate] * self.max_repeats
            further += bucket[sizes[rate] : max(sizes.values())]
        return [*problems, *further]

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, shapers=(*host.shapers, self.calibrate))

    def calibrate(self, batch: Batch, rewards: TokenRewards) -> TokenRewards:
        mask = rewards.mask & (rewards.values.abs() < self.mask_beyond)
        means = batch.mean_of_each(rewards.values, mask).cpu().numpy()
        kept, shifts = ~np.isnan(means), np.zeros(len(means))
        is_right = np.array([t.correct for t in batch.trajectories])
        for group, rows in enumerate(batch.groups):
            shuffled = batch.step.random("balance", group).permutation(rows)
            right, wrong = (shuffled[(kept & side)[shuffled]] for side in (is_right, ~is_right))
            if len(right) and len(wrong):
                if ratio := self.right_to_wrong:
                    counts = max(round(len(wrong) * ratio), 1), max(round(len(right) / ratio), 1)
                    right, wrong = right[: counts[0]], wrong[: counts[1]]
                    kept[rows] = np.isin(rows, [*right, *wrong])
                shortfall = self._shortfall(means[right].tolist(), means[wrong].tolist())
                upward = {"both": 0.5, "right": 1, "wrong": 0}[self.shifted]
                shifts[right], shifts[wrong] = upward * shortfall, (upward - 1) * shortfall
                batch.step.log("margin_shortfall", shortfall)
        values = rewards.values + batch.spread(shifts.tolist())
        return TokenRewards(values, mask & batch.spread(kept.tolist()))

    def _shortfall(self, right: list[float], wrong: list[float]) -> float:
        gaps = {"mean": float(np.mean(right) - np.mean(wrong)), "minmax": min(right) - max(wrong)}
        return 0 if self.margin is None else max(self.margin - gaps[self.margin_of], 0)
