"""What each arm cost, what it had reached at each cost, and what that means for a comparison."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, takewhile
from statistics import fmean
from typing import Any

import numpy as np

from reflectory.engine.spending import FLOPS, TOKEN_COSTS
from reflectory.evaluation.report.rows import Row, headline
from reflectory.evaluation.report.symptoms import History
from reflectory.tasks.measures import MEASURES
from reflectory.training.validation import AT_START

Point = tuple[float, float]  # FLOP so far, and a result

UNEQUAL = 1.5  # a ratio of costs that a budget's overshoot does not explain
REWARD_POINTS, STEPS_IN_A_POINT = 10, 4  # a single step's reward is too noisy to read
SAME_START = 0.02  # greedy validations of one model on the same problems differ only by rounding
# Methods that need nothing but the problems and their rewards or solutions
BASELINES = ("grpo", "dr_grpo", "dapo", "rloo", "gspo", "cispo", "maxrl", "sft")


def own_cost(runs: Collection[History]) -> dict[str, float]:
    """The mean over an arm's runs. It has no FLOP if a stored run did not count them."""
    names = ("seconds", *TOKEN_COSTS, *[FLOPS] * _has_flops(runs))
    return {name: fmean(sum(step.get(name, 0) for step in run) for run in runs) for name in names}


def curves_against_cost(runs: Collection[History]) -> dict[str, Any]:
    """The keys `validation_curve` and `reward_curve` of an arm's row, where it has them."""
    found: dict[str, Any] = {}
    if not _has_flops(runs):
        return found
    for measure in MEASURES:
        if points := _mean([_validations(run, f"validation/{measure}") for run in runs]):
            found["validation_curve"] = {"measure": measure, "points": points}
    if points := _mean([*map(_rewards, runs)]):
        found["reward_curve"] = {"points": points}
    return found


def _has_flops(runs: Collection[History]) -> bool:
    return all(FLOPS in step for run in runs for step in run)


def _validations(run: History, metric: str) -> list[Point]:
    spent = accumulate(step[FLOPS] for step in run)
    points = [(at, step[metric]) for at, step in zip(spent, run, strict=True) if metric in step]
    return [(0, run[0][AT_START]), *points] if points and AT_START in run[0] else points


def _rewards(run: History) -> list[Point]:
    """A step's replies are sampled before its update, so they show what earlier steps bought."""
    spent = accumulate((step[FLOPS] for step in run), initial=0)
    points = [(at, row["reward"]) for at, row in zip(spent, run, strict=False) if "reward" in row]
    count = min(max(len(points) // STEPS_IN_A_POINT, 2), REWARD_POINTS)
    stretches = np.array_split(points, count) if len(points) > 1 else []
    return [(float(at), float(reward)) for at, reward in (s.mean(0) for s in stretches)]


def _mean(curves: Sequence[Sequence[Point]]) -> list[list[float]]:
    """Seeds differ in cost and in steps, so each is read at the same shares of its own cost."""
    if any(len(curve) < 2 or not curve[-1][0] for curve in curves):
        return []
    totals = [curve[-1][0] for curve in curves]
    longest = max(curves, key=len)
    shares = np.array([at for at, _ in longest]) / longest[-1][0]
    values = [
        np.interp(shares * total, *np.transpose(curve))
        for curve, total in zip(curves, totals, strict=True)
    ]
    points: list[list[float]] = np.transpose([shares * fmean(totals), np.mean(values, 0)]).tolist()
    return points


def amount(flops: float | None) -> str:
    """As one would write a `flop_budget`."""
    return "unknown" if flops is None else f"{flops:.1e}".replace("e+", "e") if flops else "0"


def cost_notes(rows: Sequence[Row], compared: Sequence[Row]) -> list[str]:
    """`compared` are the pairs that the verdict speaks of."""
    trained = {row["name"]: row for row in rows if FLOPS in row.get("cost", {})}
    notes = [note for pair in compared for note in _unequal(pair, trained)]
    for name in dict.fromkeys(row["name"] for row in rows if headline(row).direction > 0):
        if name in trained and trained[name]["role"] == "student":
            notes += _reached(trained[name], trained.values())
    return [*dict.fromkeys(notes)]


def _unequal(pair: Row, trained: dict[str, Row]) -> Iterator[str]:
    """Only where the better one cost more. A better result for less needs no caution."""
    names = pair["first"], pair["second"]
    if not pair["difference"] or not trained.keys() >= {*names}:
        return
    ahead, behind = (trained[name] for name in (names if pair["difference"] > 0 else names[::-1]))
    for key, scope in (
        (FLOPS, "to train"),
        ("flops_charged", "once teachers and data are charged"),
    ):
        more, less = (row["cost"].get(key) for row in (ahead, behind))
        if key != FLOPS and behind.get("cost_leaves_out"):
            return
        if more and less and more >= UNEQUAL * less:
            name, own = behind["name"], behind["cost"][FLOPS]
            teaching = f" With its teachers and data, it has already cost {_charged(behind)}."
            yield (
                f"{ahead['name']} cost {more / less:.1f} times as much as {name} {scope} "
                f"({amount(more)} against {amount(less)} FLOP). {name} might do as well with a "
                f"flop_budget of {amount(more - less + own)} in place of its steps or epochs."
                + teaching
                * (key == FLOPS and _is_taught(behind))
            )
            return


def _is_taught(arm: Row) -> bool:
    """Whether it reads any teacher, traces or mined data."""
    cost = arm["cost"]
    return bool(arm.get("cost_leaves_out")) or cost.get("flops_charged") != cost[FLOPS]


def _charged(arm: Row) -> str:
    flops = arm["cost"].get("flops_charged")
    if flops is None:
        return "more"
    return f"{'at least ' * bool(arm.get('cost_leaves_out'))}{amount(flops)} FLOP"


def is_baseline(arm: Row) -> bool:
    return arm["method"] in BASELINES and not _is_taught(arm)


def _reached(arm: Row, others: Collection[Row]) -> Iterator[str]:
    """The baseline that gets to the arm's last validation result most cheaply, if any does."""
    if is_baseline(arm) or not (curve := arm.get("validation_curve")):
        return
    (first_at, at_start), (_, level) = curve["points"][0], curve["points"][-1]
    if first_at or level <= at_start:
        return
    found = []
    for other in others:
        theirs = other.get("validation_curve")
        if not theirs or not is_baseline(other) or other["start"] != arm["start"]:
            continue
        # Arms with other `domains` or reply lengths are validated differently from the start.
        began = theirs["points"][0]
        is_alike = not began[0] and abs(began[1] - at_start) <= SAME_START * max(abs(at_start), 1)
        # One lucky validation is not enough: it has to stay there.
        stayed = [*takewhile(lambda point: point[1] >= level, reversed(theirs["points"]))]
        if stayed and is_alike and theirs["measure"] == curve["measure"]:
            found.append((stayed[-1][0], other["name"], other["method"]))
    if found:
        (flops, name, method), measure = min(found), MEASURES[curve["measure"]]
        own, charged = arm["cost"][FLOPS], arm["cost"].get("flops_charged", 0)
        yield (
            f"{name} ({method}) reaches {arm['name']}'s last validation {measure.title} of "
            f"{measure.level(level)} within {amount(flops)} FLOP. {arm['name']} spent {amount(own)}"
            + f", or {amount(charged)} with its teachers and data" * (charged > own)
            + "."
        )
