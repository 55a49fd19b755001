"""Rows of results in plain sentences."""

from collections.abc import Iterator, Mapping, Sequence

from reflectory.evaluation.report.cautions import (
    cut_offs,
    gain_with_length,
    grading_faults,
    interval_notes,
    losses,
    shallow_gains,
    training_faults,
)
from reflectory.evaluation.report.constant_answers import constant_answers
from reflectory.evaluation.report.costs import cost_notes
from reflectory.evaluation.report.drifts import large_drifts
from reflectory.evaluation.report.judges import parting_judges
from reflectory.evaluation.report.rivals import against_rival, best_prompts, missing_rivals
from reflectory.evaluation.report.rows import Result, Row, headline, measure_in
from reflectory.evaluation.report.strategies import strategy_notes

FEW = 8  # rows of students that each get a sentence


def gain(row: Row) -> str:
    return headline(row).gained if "gain" in row else ""


def over_rival(row: Row) -> str:
    return lead.gained if (lead := headline(row).over_best_prompt) else ""


def measured(finding: Row) -> str:
    if not (found := finding["estimate"]):
        return "not measured"
    interval = f"{found['value']:.2f} [{found['low']:.2f}, {found['high']:.2f}]"
    return f"{interval} on {finding['problems']:,} problems"


def method(row: Row) -> str:
    return f"{row.get('method', '')}{' (extra context)' if row.get('extra_context') else ''}"


def table(rows: Sequence[Row]) -> list[dict[str, str]]:
    is_mixed = len({*map(measure_in, rows)}) > 1
    has_rivals = any("over_rival" in row for row in rows)

    def result(row: Row) -> dict[str, str]:
        title, interval = measure_in(row).title, headline(row).interval
        return (
            {"Measure": title, "Result": interval} if is_mixed else {title.capitalize(): interval}
        )

    return [
        {
            "Model": row["name"],
            "Method": method(row),
            "Benchmark": row["benchmark"],
            **result(row),
            "Gain": gain(row),
            **({"Over best prompt": over_rival(row)} if has_rivals else {}),
            "Cut off": f"{row['truncated']:.0%}",
        }
        for row in rows
    ]


def verdicts(rows: Sequence[Row], comparisons: Sequence[Row] = ()) -> list[str]:
    """A sentence for each student and benchmark, how the best compare, and what to doubt."""
    students = [row for row in rows if row["role"] == "student"]
    by_name = {(row["name"], row["benchmark"]): row for row in rows}
    each = (_verdict(r) + against_rival(r, by_name[r["start"], r["benchmark"]]) for r in students)
    found = _grouped_verdicts(students) if len(students) > FEW else each
    sentences = [*found] or ["This recipe trains no students."]
    sentences += best_prompts(rows)
    sentences += large_drifts(rows)
    for row in students:
        sentences += strategy_notes(row, by_name[row["start"], row["benchmark"]])
        sentences += parting_judges(row, students)
        sentences += gain_with_length(row, by_name[row["start"], row["benchmark"]])
    sentences += constant_answers(rows)
    sentences += losses(students)
    sentences += dict.fromkeys(f"{r['name']} {s}" for r in rows for s in r.get("symptoms", ()))
    sentences += [
        f"{name} is not trained. It is tested with extra context in its prompt, unlike the others."
        for name in dict.fromkeys(row["name"] for row in students if row["extra_context"])
    ]
    sentences += map(compared, leaders := _leaders(rows, comparisons))
    sentences += cost_notes(rows, leaders)
    sentences += [sentence for row in students for sentence in shallow_gains(row)]
    for row in rows:
        sentences += cut_offs(row, by_name.get((row.get("start"), row["benchmark"])))
    sentences += missing_rivals(rows)
    return [*training_faults(rows), *grading_faults(rows), *sentences, *interval_notes(rows)]


def difference(pair: Row) -> str:
    ends = pair["corrected_low"], pair["corrected_high"]
    return measure_in(pair).difference(pair["difference"], *ends)


def compared(pair: Row) -> str:
    first, second, count = pair["first"], pair["second"], pair["corrected_for"]
    measure = measure_in(pair)
    figures = f"on {pair['benchmark']}: {difference(pair)} {measure.unit}"
    figures += f", corrected for {count:,} comparisons." if count > 1 else "."
    if "sought" not in pair and pair["single_seed"]:
        side = "above" if pair["difference"] > 0 else "below"
        return (
            f"As trained here, {first} scores {side} {second} {figures} With one seed, that ranks "
            "these two models and not their methods: another seed could reverse it."
        )
    if "sought" not in pair:
        return f"{first} {'beats' if pair['difference'] > 0 else 'trails'} {second} {figures}"
    if not pair["sought"]:
        return f"All replies of {first} and {second} on {pair['benchmark']} got the same score."
    needed = (
        f"about {pair['problems_needed']:,} problems" if pair["problems_needed"] else "more seeds"
    )
    return (
        f"{first} and {second} cannot be told apart {figures} Finding a difference of "
        f"{measure.number(pair['sought'], pair['sought'])} would take {needed}."
    )


def _leaders(rows: Sequence[Row], comparisons: Sequence[Row]) -> list[Row]:
    """The best two that share a starting model. Comparisons come ranked, so theirs is the first."""
    start_of, found = {row["name"]: row.get("start") for row in rows}, dict[object, Row]()
    for pair in comparisons:
        if start_of[pair["first"]] == start_of[pair["second"]]:
            found.setdefault((pair["benchmark"], start_of[pair["first"]]), pair)
    return list(found.values())


def _grouped_verdicts(students: Sequence[Row]) -> Iterator[str]:
    def grouped(results: Mapping[str, Result], where: str, *findings: str) -> Iterator[str]:
        ranked = sorted(results.items(), key=lambda named: -named[1].gain)
        for direction, finding in zip((1, 0, -1), findings, strict=True):
            found = [
                f"{n} ({r.amount(r.gain, '+')})" for n, r in ranked if r.direction == direction
            ]
            if found:
                yield f"{finding} {where}: {', '.join(found)}."

    for benchmark in dict.fromkeys(row["benchmark"] for row in students):
        results = {row["name"]: headline(row) for row in students if row["benchmark"] == benchmark}
        findings = "Better than", "No clear change from", "Worse than"
        yield from grouped(results, f"their start on {benchmark}", *findings)
        leads = {name: lead for name, one in results.items() if (lead := one.over_best_prompt)}
        findings = "Better than", "Not shown to be any better than", "Clearly worse than"
        yield from grouped(leads, f"the best prompt on {benchmark}", *findings)


def _verdict(row: Row) -> str:
    findings = {1: "improved on", 0: "shows no clear change from", -1: "did worse than"}
    result = headline(row)
    return (
        f"{row['name']} ({row['method']}) {findings[result.direction]} {row['start']} on "
        f"{row['benchmark']}: {result.gained} {result.measure.unit}, to {result.level}."
    )
