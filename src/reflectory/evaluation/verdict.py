"""Rows of results in plain sentences."""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

TOO_MANY_CUT_OFF = 0.1
_SHALLOW_GAINS = {
    "gain_where_cut_off": "was cut off",
    "gain_where_format_missed": "wrote the right answer, but not as its final one",
}


def share(row: Row) -> str:
    return f"{100 * row['accuracy']:.1f}% [{100 * row['low']:.1f}, {100 * row['high']:.1f}]"


def points(value: float, low: float, high: float) -> str:
    return f"{100 * value:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def gain(row: Row) -> str:
    return points(row["gain"], row["gain_low"], row["gain_high"]) if "gain" in row else ""


def measured(finding: Row) -> str:
    if not (found := finding["estimate"]):
        return "not measured"
    interval = f"{found['value']:.2f} [{found['low']:.2f}, {found['high']:.2f}]"
    return f"{interval} on {finding['problems']:,} problems"


def method(row: Row) -> str:
    return f"{row.get('method', '')}{' (extra context)' if row.get('extra_context') else ''}"


def table(rows: Sequence[Row]) -> list[dict[str, str]]:
    return [
        {
            "Model": row["name"],
            "Method": method(row),
            "Benchmark": row["benchmark"],
            "Accuracy": share(row),
            "Gain": gain(row),
            "Cut off": f"{row['truncated']:.0%}",
        }
        for row in rows
    ]


def verdicts(rows: Sequence[Row], comparisons: Sequence[Row] = ()) -> list[str]:
    """A sentence for each student and benchmark, how the best compare, and what to doubt."""
    students = [row for row in rows if row["role"] == "student"]
    sentences = [_verdict(row) for row in students] or ["This recipe trains no students."]
    sentences += _losses(students)
    sentences += dict.fromkeys(f"{r['name']} {s}" for r in rows for s in r.get("symptoms", ()))
    sentences += [
        f"{name} is not trained. It is tested with extra context in its prompt, unlike the others."
        for name in dict.fromkeys(row["name"] for row in students if row["extra_context"])
    ]
    sentences += map(compared, _leaders(rows, comparisons))
    sentences += [
        f"{100 * row[key]:.1f} of {row['name']}'s {100 * row['gain']:.1f} points on "
        f"{row['benchmark']} were won where {row['start']} {fault}. That part may be only a change "
        "of style."
        for row in students
        for key, fault in _SHALLOW_GAINS.items()
        if row["gain_low"] > 0 and row[key] > row["gain"] / 2
    ]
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
    sentences += [
        f"{row['episodes']['context_full']:.0%} of {row['name']}'s episodes on {row['benchmark']} "
        "filled their context. Raise the environment's max_tokens."
        for row in rows
        if row.get("episodes", {}).get("context_full", 0) >= TOO_MANY_CUT_OFF
    ]
    if any(row["seeds"] == 1 for row in students):
        sentences.append("With one seed, seed noise is unknown: intervals cover only the problems.")
    return sentences


def difference(pair: Row) -> str:
    return points(pair["difference"], pair["corrected_low"], pair["corrected_high"])


def compared(pair: Row) -> str:
    first, second, count = pair["first"], pair["second"], pair["comparisons"]
    figures = f"on {pair['benchmark']}: {difference(pair)} points"
    figures += f", corrected for {count:,} comparisons." if count > 1 else "."
    if "sought" not in pair:
        return f"{first} {'beats' if pair['difference'] > 0 else 'trails'} {second} {figures}"
    needed = (
        f"about {pair['problems_needed']:,} problems" if pair["problems_needed"] else "more seeds"
    )
    return (
        f"{first} and {second} cannot be told apart {figures} Finding a difference of "
        f"{100 * pair['sought']:.1f} would take {needed}."
    )


def _losses(students: Sequence[Row]) -> list[str]:
    gained = {row["name"]: row["benchmark"] for row in students if row["gain_low"] > 0}
    return [
        f"{row['name']} pays for its gain on {gained[row['name']]} with {-100 * row['gain']:.1f} "
        f"points of accuracy on {row['benchmark']}."
        for row in students
        if row["gain_high"] < 0 and row["name"] in gained
    ]


def _leaders(rows: Sequence[Row], comparisons: Sequence[Row]) -> list[Row]:
    """The best two that share a starting model. Comparisons come ranked, so theirs is the first."""
    start_of, found = {row["name"]: row.get("start") for row in rows}, dict[object, Row]()
    for pair in comparisons:
        if start_of[pair["first"]] == start_of[pair["second"]]:
            found.setdefault((pair["benchmark"], start_of[pair["first"]]), pair)
    return list(found.values())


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
