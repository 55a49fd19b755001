"""Rows of results in plain sentences."""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

TOO_MANY_CUT_OFF = 0.1


def share(row: Row) -> str:
    return f"{100 * row['accuracy']:.1f}% [{100 * row['low']:.1f}, {100 * row['high']:.1f}]"


def points(value: float, low: float, high: float) -> str:
    return f"{100 * value:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def gain(row: Row) -> str:
    return points(row["gain"], row["gain_low"], row["gain_high"]) if "gain" in row else ""


def table(rows: Sequence[Row]) -> list[dict[str, str]]:
    return [
        {
            "Model": row["name"],
            "Method": row.get("method", ""),
            "Benchmark": row["benchmark"],
            "Accuracy": share(row),
            "Gain": gain(row),
            "Cut off": f"{row['truncated']:.0%}",
        }
        for row in rows
    ]


def verdicts(rows: Sequence[Row]) -> list[str]:
    """A sentence for each student and benchmark, then what to keep in mind."""
    students = [row for row in rows if row["role"] == "student"]
    sentences = [_verdict(row) for row in students] or ["This recipe trains no students."]
    sentences += [
        f"{row['truncated']:.0%} of {row['name']}'s replies on {row['benchmark']} were cut off and "
        "count as wrong, which distorts comparisons with it. Raise evaluation.max_new_tokens."
        for row in rows
        if row["truncated"] >= TOO_MANY_CUT_OFF
    ]
    sentences += [
        f"{row['grading_faults']:.1%} of {row['name']}'s replies on {row['benchmark']} could not "
        "be graded and count as wrong. The stage's log gives the first cause."
        for row in rows
        if row["grading_faults"]
    ]
    if any(row["seeds"] == 1 for row in students):
        sentences.append("With one seed, the intervals cover the choice of problems, not of seed.")
    return sentences


def _verdict(row: Row) -> str:
    if row["gain_low"] > 0:
        finding = "improved on"
    elif row["gain_high"] < 0:
        finding = "did worse than"
    else:
        finding = "shows no clear change from"
    return (
        f"{row['name']} ({row['method']}) {finding} {row['start']} on {row['benchmark']}: "
        f"{gain(row)} points, to {row['accuracy']:.1%}."
    )
