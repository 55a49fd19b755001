"""How much of a gain is left once the length of the replies is allowed for.

On each problem, d is the difference in score, and x is the log of the ratio of the two lengths.
The line d = a + b x is fitted by least squares, and a is the gain at equal length.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from reflectory.evaluation.benchmarks import in_order
from reflectory.evaluation.scores import Scores, groups_of
from reflectory.evaluation.statistics import Estimate, Table, mean_score, paired_gain
from reflectory.tasks.measures import ACCURACY
from reflectory.tasks.problems import Attempt

Runs = Sequence[Sequence[Attempt]]  # for each seed, attempts at the same problems

NOTABLE_CHANGE = np.log(1.1)  # in the length of a typical reply


def gain_at_equal_length(runs: Runs, baseline: Runs) -> Estimate | None:
    """With a 95% interval. None unless the replies got clearly longer or shorter."""
    groups = groups_of(runs[0])
    x = _log_lengths(runs) - _log_lengths(baseline).mean(0)  # [seeds, problems]
    change = mean_score(Table(x, groups), float(np.ptp(x)))
    if abs(change.value) < NOTABLE_CHANGE or change.low <= 0 <= change.high:
        return None
    ours, theirs = Scores.of(*runs), Scores.of(*baseline)
    # Length cannot sway a check of the answer, so there the line is not followed beyond the data.
    if ours.measure is ACCURACY and not x.min() <= 0 <= x.max():
        return None
    span = ours.span_with(theirs)
    if not span or x.std() < 1e-9:  # all replies changed alike, so no line can be fitted
        return Estimate(0, -span, span)
    d = ours.table(ours.value).scores - theirs.table(theirs.value).scores.mean(0)
    slope = ((x - x.mean()) * d).mean() / x.var()
    gain = d.mean() - slope * x.mean()
    # The intercept is a weighted mean of d. Its noise is that of the residuals, so weighted.
    weights = 1 - x.mean() * (x - x.mean()) / x.var()
    shares = Table(gain + weights * (d - gain - slope * x), groups)
    nothing = Table(np.zeros(len(groups)), groups)
    found = paired_gain(shares, nothing, span=span * float(np.sqrt((weights**2).mean())))
    return Estimate(*np.clip([gain, found.low, found.high], -span, span).tolist())


def _log_lengths(runs: Runs) -> NDArray[np.float64]:
    """[seeds, problems]."""
    means = [[fmean(a.tokens for a in tries) for tries in in_order(run)] for run in runs]
    return np.log(np.maximum(means, 1))
