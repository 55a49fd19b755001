"""Uni-OPD: balanced data and a margin between right and wrong replies (arXiv:2605.03677).

    repeat problems whose pass rate is between 0 and 1                         `UniOpd.problems`
    mask replies of a group's commoner outcome, towards right_to_wrong         `UniOpd.balance`
    G    = a reply's mean of r, over its tokens with |r| < mask_beyond         `UniOpd.calibrate`
    s    = max(margin - (mean G of right replies - mean G of wrong ones), 0)   `UniOpd.shortfall`
    A    = r + s / 2 in right replies, and r - s / 2 in wrong ones             `UniOpd.calibrate`
    loss = the host's loss, with A in place of r                               `UniOpd.attach`

r is the host's token reward, which is ln q(y) - ln p_old(y) for the teacher q, the sampled token y
and the student p_old that sampled it. A group with only one outcome is not balanced or shifted.
"""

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
    """Uni-OPD balances prompts and outcomes, and makes right replies earn more than wrong ones."""

    paper: ClassVar[str] = "arXiv:2605.03677"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | {"rollouts": 16, "clip_high": 0.28}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.WRITTEN_REWARDS, Hook.GRADES, Hook.PROMPTS)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.UNFINISHED,)

    name: str = "uni_opd"
    pass_rates: Annotated[str | None, Names("pass_rates")] = None
    """The entry of `mined`, of kind `pass_rates`, that was measured on the student. If it is set,
    problems of middling difficulty are repeated."""
    max_repeats: PositiveInt = 4
    """The most times that one problem may appear in an epoch."""
    right_to_wrong: PositiveFloat | None = 1.0
    """The ratio of right to wrong replies that is reached in each group by masking some of them.
    With null, none is masked."""
    margin: NonNegativeFloat | None = 0.4
    """The least amount by which right replies must lead wrong ones in mean token reward, which is
    the paper's delta. With null, no reward is shifted."""
    margin_of: Literal["mean", "minmax"] = "mean"
    """With `mean`, the margin is between the means of the right and the wrong replies. With
    `minmax`, it is between the worst right reply and the best wrong one."""
    shifted: Literal["both", "right", "wrong"] = "both"
    """Which replies have their rewards shifted to make up the margin."""
    mask_beyond: PositiveFloat = 10.0
    """A token is masked if the absolute value of its reward is at least this."""

    def problems(self, setup: Setup) -> Sequence[Problem]:
        problems = setup.answered_problems(self.name)
        rates = measured_rates(setup.resources.folder(self.pass_rates)) if self.pass_rates else {}
        sizes = Counter(rates[p.id] for p in problems if p.id in rates)
        repeated: list[Problem] = []
        for rate in (rate for rate in sizes if 0 < rate < 1):
            bucket = [p for p in problems if rates.get(p.id) == rate] * self.max_repeats
            repeated += bucket[sizes[rate] : max(sizes.values())]
        return [*problems, *repeated]

    def attach(self, host: Objective, setup: Setup) -> Objective:
        return replace(host, shapers=(*host.shapers, self.calibrate))

    def calibrate(self, batch: Batch, rewards: TokenRewards) -> TokenRewards:
        mask = rewards.mask & (rewards.values.abs() < self.mask_beyond)
        means = batch.mean_of_each(rewards.values, mask).cpu().numpy()  # [trajectories]
        kept, shifts = ~np.isnan(means), np.zeros(len(means))
        is_right = np.array([t.correct for t in batch.trajectories])
        for group, rows in enumerate(batch.groups):
            shuffled = batch.step.random("balance", group).permutation(rows)
            right, wrong = (shuffled[(kept & side)[shuffled]] for side in (is_right, ~is_right))
            if len(right) and len(wrong):
                most_right, most_wrong = self.balance(len(right), len(wrong))
                right, wrong = right[:most_right], wrong[:most_wrong]
                kept[rows] = np.isin(rows, [*right, *wrong])
                shortfall = self.shortfall(means[right].tolist(), means[wrong].tolist())
                upward = {"both": 0.5, "right": 1, "wrong": 0}[self.shifted]
                shifts[right], shifts[wrong] = upward * shortfall, (upward - 1) * shortfall
                batch.step.log("margin_shortfall", shortfall)
        values = rewards.values + batch.spread(shifts.tolist())
        return TokenRewards(values, mask & batch.spread(kept.tolist()))

    def balance(self, right: int, wrong: int) -> tuple[int, int]:
        """The most right and wrong replies to keep, in a group that has so many of each."""
        if not (ratio := self.right_to_wrong):
            return right, wrong
        return max(round(wrong * ratio), 1), max(round(right / ratio), 1)

    def shortfall(self, right: list[float], wrong: list[float]) -> float:
        gaps = {"mean": float(np.mean(right) - np.mean(wrong)), "minmax": min(right) - max(wrong)}
        return 0 if self.margin is None else max(self.margin - gaps[self.margin_of], 0)
