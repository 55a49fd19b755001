"""The top of a report, which is as long for forty arms as for two."""

from collections.abc import Iterable, Iterator, Sequence

from reflectory.engine.spending import FLOPS
from reflectory.evaluation.report import cautions
from reflectory.evaluation.report.constant_answers import constant_answers
from reflectory.evaluation.report.costs import amount
from reflectory.evaluation.report.drifts import large_drifts
from reflectory.evaluation.report.judges import parting_judges
from reflectory.evaluation.report.next_step import next_step
from reflectory.evaluation.report.rows import Row, headline, measure_in
from reflectory.evaluation.report.standing import Standing, charged, ranked

NAMED = 3  # the most names in a list


def answer(rows: Sequence[Row], comparisons: Sequence[Row]) -> dict[str, str]:
    """A short paragraph under each heading. There are none without a student."""
    if not (standing := Standing.of(rows, comparisons)):
        return {}
    return {
        "Best arm": " ".join([*_best(standing), *_elsewhere(standing)]),
        "How sure": " ".join([*_against_arms(standing), *_certainty(standing)]),
        "Cost": " ".join(_cost(standing)),
        "Try next": next_step(standing),
    }


def _best(standing: Standing) -> Iterator[str]:
    best, start, result = standing.best, standing.start, headline(standing.best)
    arms = [best, *(row for row, _ in standing.others)]
    gained = [row for row in arms if headline(row).direction > 0]
    if standing.others and not gained:
        yield "No arm clearly improved on its start."
    tied = [row["name"] for row, pair in standing.others if not pair["difference"]]
    place = "gets"
    if standing.others:
        place = f"ties with {_listed(tied)} at" if tied else f"leads the {len(arms)} arms with"
    change = {1: "a clear gain over", 0: "no clear change from", -1: "clearly worse than"}
    yield (
        f"{best['name']} ({best['method']}) {place} {result.level} on {best['benchmark']}. That is "
        f"{change[result.direction]} its start, {start['name']}: {result.gained} "
        f"{result.measure.unit}."
    )
    if gained and result.direction <= 0:
        most = max(gained, key=lambda row: headline(row).gain)
        yield f"{most['name']} gained most, over {most['start']}: {headline(most).gained}."
    here = (row for row in standing.rows if row["benchmark"] == best["benchmark"])
    rest = (row for row in here if row["role"] != "student" and row is not start)
    top = max(rest, key=lambda row: headline(row).value, default=None)
    if top and headline(top).value > result.value:
        yield f"The {top['role']} {top['name']} scores higher, with {headline(top).level}."


def _elsewhere(standing: Standing) -> Iterator[str]:
    name, students = standing.best["name"], [r for r in standing.rows if r["role"] == "student"]
    own = [row for row in students if row["name"] == name and row is not standing.best]
    for direction, finding in {1: "also gains", 0: "shows no clear change", -1: "loses"}.items():
        if where := [row["benchmark"] for row in own if headline(row).direction == direction]:
            yield f"{name} {finding} on {_listed(where)}."
    leaders = (
        (row, ranked([one for one in students if one["benchmark"] == row["benchmark"]])[0])
        for row in own
    )
    if ahead := [
        f"{leader['name']} on {row['benchmark']} (a gain of {headline(leader).gained})"
        for row, leader in leaders
        if headline(leader).value > headline(row).value
    ]:
        yield f"Other benchmarks have another leader: {_listed(ahead)}."


def _against_arms(standing: Standing) -> Iterator[str]:
    name = standing.best["name"]
    if close := standing.close:
        yield f"{name} cannot be told from {_listed(row['name'] for row, _ in close)}."
    elif standing.others:
        second, pair = standing.others[0]
        ends = pair["corrected_low"], pair["corrected_high"]
        whom = "every other arm, and of the nearest, {}," if standing.others[1:] else "{}"
        yield (
            f"{name} is clearly ahead of {whom.format(second['name'])} by "
            f"{measure_in(pair).difference(pair['difference'], *ends)} {measure_in(pair).unit}."
        )


def _certainty(standing: Standing) -> Iterator[str]:
    best = standing.best
    if lead := headline(best).over_best_prompt:
        finding = {1: "clearly better", 0: "not shown to be better", -1: "clearly worse"}
        yield (
            f"{best['name']} is {finding[lead.direction]} than its start with the best prompt: "
            f"{lead.gained} {lead.measure.unit}."
        )
    seeds = f"{best['seeds']} seeds" if best["seeds"] > 1 else "one seed, so it ranks no methods"
    yield f"This rests on {best['problems']:,} problems of {best['benchmark']} and {seeds}."
    if doubts := _doubts(standing):
        yield f"Read the findings on {_listed(doubts, len(doubts))} before you rely on it."


def _doubts(standing: Standing) -> list[str]:
    best, start = standing.best, standing.start
    students = [row for row in standing.rows if row["role"] == "student"]
    found = {
        "ungraded replies": standing.has_ungraded_replies,
        "cut-off replies": standing.has_cut_off_replies or [*cautions.cut_offs(best, start)],
        "style": [*cautions.shallow_gains(best)],
        "length": [*cautions.gain_with_length(best, start)],
        "the commonest label": [*constant_answers([best])],
        "its judges": [*parting_judges(best, students)],
        "drift": [*large_drifts([best])],
        "its extra context": best["extra_context"],
    }
    return [doubt for doubt, is_raised in found.items() if is_raised]


def _cost(standing: Standing) -> Iterator[str]:
    best, name, cost = standing.best, standing.best["name"], standing.best["cost"]
    if cost["seconds"]:
        flops = f" and {amount(cost[FLOPS])} FLOP" if FLOPS in cost else ""
        yield f"One run of {name} took {_duration(cost['seconds'])}{flops} to train."
    else:
        yield f"{name} is not trained."
    whole = cost.get("flops_charged")
    if best.get("cost_leaves_out"):
        yield "It also used a hosted model or imported replies, whose cost is not known."
    elif whole and whole > cost.get(FLOPS, 0):
        yield f"With its teachers and data, it cost {amount(whole)} FLOP."
    elif whole is None and cost["teachers_seconds"]:
        yield f"Its teachers and data took another {_duration(cost['teachers_seconds'])}."
    if strategy := best.get("strategy"):
        yield (
            f"It writes {strategy['tokens']:,.0f} tokens for a problem, where its start writes "
            f"{standing.start['length']:,.0f}."
        )
    if bargain := standing.bargain:
        yield f"{bargain['name']} cannot be told from it, and cost {amount(charged(bargain))} FLOP."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def _listed(names: Iterable[str], most: int = NAMED) -> str:
    *first, last = every = [*names]
    if len(every) > most:
        first, last = every[: most - 1], f"{len(every) - most + 1} more"
    return f"{', '.join(first)} and {last}" if first else last
