"""The best arm of a report, with the rows that it is set beside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from reflectory.engine.spending import FLOPS
from reflectory.evaluation.report.cautions import (
    TOO_MANY_CUT_OFF,
    grading_faults,
    ran_on,
    training_faults,
)
from reflectory.evaluation.report.costs import UNEQUAL
from reflectory.evaluation.report.rows import Row, headline


@dataclass(frozen=True)
class Standing:
    """On the first benchmark where an arm clearly gained, or else on the first of all. The
    intervals hold at once, so choosing it by the results does not flatter them."""

    rows: Sequence[Row]  # of every benchmark
    best: Row
    start: Row
    others: Sequence[tuple[Row, Row]]  # each other arm and its comparison with the best, ranked

    @classmethod
    def of(cls, rows: Sequence[Row], comparisons: Sequence[Row]) -> Self | None:
        if not (students := [row for row in rows if row["role"] == "student"]):
            return None
        gained = {row["benchmark"] for row in students if headline(row).direction > 0}
        benchmarks = [row["benchmark"] for row in students]
        benchmark = min(benchmarks, key=lambda name: name not in gained)
        best, *rest = ranked([row for row in students if row["benchmark"] == benchmark])
        here = (pair for pair in comparisons if pair["benchmark"] == benchmark)
        pairs = {frozenset((pair["first"], pair["second"])): pair for pair in here}
        others = [(row, pairs[frozenset((best["name"], row["name"]))]) for row in rest]
        [start] = (r for r in rows if (r["name"], r["benchmark"]) == (best["start"], benchmark))
        return cls(rows, best, start, others)

    @property
    def has_ungraded_replies(self) -> bool:
        """Another arm's may be why it is behind, so they count too."""
        compared = [self.best, self.start, *(row for row, _ in self.others)]
        # In a simulator, it is the world model that fails to answer, and no grader needs mending.
        real = [row for row in compared if not row.get("environment_steps", {}).get("simulated")]
        return any([*training_faults(real), *grading_faults(compared)])

    @property
    def has_cut_off_replies(self) -> bool:
        """In any that the best is set beside, unless training made that one run on."""
        starts = {
            row["name"]: row for row in self.rows if row["benchmark"] == self.best["benchmark"]
        }
        rival = self.start.get("rival", {})
        shares: list[float] = [self.start["truncated"], rival.get("truncated", 0)]
        for row in (self.best, *(row for row, _ in self.others)):
            start = starts[row["start"]]
            shares += [row["truncated"]] * (
                not ran_on(row, start, row["truncated"], start["truncated"])
            )
        return max(shares) >= TOO_MANY_CUT_OFF

    @property
    def close(self) -> list[tuple[Row, Row]]:
        """The arms that cannot be told from the best."""
        return [(row, pair) for row, pair in self.others if "sought" in pair]

    @property
    def bargain(self) -> Row | None:
        """The cheapest of those that clearly gained, if it is much cheaper than the best."""
        gained = (row for row, _ in self.close if headline(row).direction > 0)
        known = (row for row in gained if charged(row) is not None)
        cheapest = min(known, key=lambda row: charged(row) or 0, default=None)
        whole = charged(self.best)
        return (
            cheapest if cheapest and whole and UNEQUAL * (charged(cheapest) or 0) <= whole else None
        )


def charged(row: Row) -> float | None:
    """FLOP with its teachers and data. None if some are unknown, or if it pays at test time."""
    if row.get("cost_leaves_out") or "strategy" in row or row["extra_context"]:
        return None
    flops: float | None = row["cost"].get("flops_charged")
    return flops


def ranked(rows: Sequence[Row]) -> list[Row]:
    """Starts, teachers and then students, each from the best down. The cheaper wins a tie."""

    def place(row: Row) -> tuple[float, ...]:
        cost = row.get("cost", {})
        spent = cost.get("flops_charged", cost.get(FLOPS, 0)), cost.get("seconds", 0)
        return ("start", "teacher", "student").index(row["role"]), -headline(row).value, *spent

    return sorted(rows, key=place)
