"""What a distillation run's curves say about why it did not gain."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from reflectory.evaluation.report.rows import Row, headline

History = Sequence[Mapping[str, float]]

ROUNDING = 1e-3  # of a mean token reward
FEWEST_STEPS = 4
_REWARDS = "teacher_reward/right", "teacher_reward/wrong"


def symptoms(runs: Sequence[History]) -> list[str]:
    """Sentences that lack their subject, from the first quarter of the steps with a teacher."""
    watched = ([step for step in run if step.keys() & _REWARDS] for run in runs)
    first = [step for run in watched for step in run[: len(run) // FEWEST_STEPS]]
    logged = [[step[name] for step in first if name in step] for name in _REWARDS]
    if not all(logged):
        return []
    right, wrong = map(fmean, logged)
    if right >= wrong - ROUNDING:
        return []
    return [
        f"shows teacher mismatch: at first, wrong answers earned more from the teacher than "
        f"right ones ({wrong:.2f} against {right:.2f} a token). Try another, or uni_opd."
    ]


def without_false_alarms(rows: Sequence[Row]) -> list[Row]:
    """A sign stays only on a result below the start's, of an arm that clearly gained nowhere."""
    gained = {row["name"] for row in rows if headline(row).direction > 0}
    return [
        row | {"symptoms": []}
        if row.get("symptoms") and (row["name"] in gained or headline(row).gain >= 0)
        else row
        for row in rows
    ]
