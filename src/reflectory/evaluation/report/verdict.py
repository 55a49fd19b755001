"""Rows of results in plain sentences."""

from collections.abc import Iterator, Sequence

from reflectory.evaluation.report.cautions import Row as Row
from reflectory.evaluation.report.cautions import (
    cut_offs,
    grading_faults,
    interval_notes,
    training_faults,
)

FEW = 8  # rows of students that each get a sentence
_SHALLOW_GAINS = {
    "gain_where_truncated": "was cut off",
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
    found = _grouped_verdicts(students) if len(students) > FEW else map(_verdict, students)
    sentences = [*found] or ["This recipe trains no students."]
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
    by_name = {(row["name"], row["benchmark"]): row for row in rows}
    for row in rows:
        sentences += cut_offs(row, by_name.get((row.get("start"), row["benchmark"])))
    return [*training_faults(rows), *grading_faults(rows), *sentences, *interval_notes(rows)]


def difference(pair: Row) -> str:
    return points(pair["difference"], pair["corrected_low"], pair["corrected_high"])


def compared(pair: Row) -> str:
    first, second, count = pair["first"], pair["second"], pair["corrected_for"]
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


def _direction(row: Row) -> int:
    return int(row["gain_low"] > 0) - int(row["gain_high"] < 0)


def _grouped_verdicts(students: Sequence[Row]) -> Iterator[str]:
    ranked = sorted(students, key=lambda row: -row["gain"])
    findings = {1: "Better than", 0: "No clear change from", -1: "Worse than"}
    for benchmark in dict.fromkeys(row["benchmark"] for row in students):
        for direction, finding in findings.items():
            rows = [r for r in ranked if (r["benchmark"], _direction(r)) == (benchmark, direction)]
            if listed := ", ".join(f"{row['name']} ({100 * row['gain']:+.1f})" for row in rows):
                yield f"{finding} their start on {benchmark}: {listed}."


def _verdict(row: Row) -> str:
    findings = {1: "improved on", 0: "shows no clear change from", -1: "did worse than"}
    finding = findings[_direction(row)]
    return (
        f"{row['name']} ({row['method']}) {finding} {row['start']} on {row['benchmark']}: "
        f"{gain(row)} points, to {row['accuracy']:.1%}."
    )
