"""What a reader of the results should doubt, in plain sentences."""

from collections.abc import Iterator, Sequence

from reflectory.evaluation.report.rows import Row, headline, measure_in, parts
from reflectory.tasks.measures import ACCURACY, PREFERENCE

TOO_MANY_CUT_OFF = 0.1
MORE_THAN_ITS_START = 0.05  # a rise in the share that is cut off which is put down to training
_SHALLOW_GAINS = {
    "gain_where_truncated": "was cut off",
    "gain_where_format_missed": "wrote the right answer, but not as its final one",
}
ONE_SEED = (
    "With one seed, seed noise is unknown: intervals cover only the problems. Each finding is "
    "about the models that were trained here, not their methods, and another seed could "
    "reverse it."
)


def training_faults(rows: Sequence[Row]) -> Iterator[str]:
    shares = {row["name"]: row["training_faults"] for row in rows if row.get("training_faults")}
    if listed := ", ".join(f"{_percent(share)} of {name}'s" for name, share in shares.items()):
        yield (
            f"Some training replies could not be graded: {listed}. "
            "An arm gets no true reward for those, so its result may understate its method. The "
            "training stage's log gives the first cause."
        )


def grading_faults(rows: Sequence[Row]) -> Iterator[str]:
    if listed := ", ".join(
        f"{_percent(share)} of {row['name']}'s on {row['benchmark']}{how}"
        for row in rows
        for how, tested in {"": row, " with its rival prompt": row.get("rival", {})}.items()
        if (share := tested.get("grading_faults"))
    ):
        yield (
            f"Some test replies could not be graded: {listed}. The results leave them out, and the "
            "intervals are wide enough to hold whether they were the best or the worst. The "
            "evaluation stage's log gives the first cause."
        )


def ran_on(row: Row, start: Row, share: float, at_start: float) -> bool:
    """Whether training raised the share of unfinished replies, and gained nothing by it."""
    has_gained = headline(row).value > headline(start).value
    return "strategy" not in row and not has_gained and share - at_start >= MORE_THAN_ITS_START


def cut_offs(row: Row, start: Row | None) -> Iterator[str]:
    """More room is the cure, unless training made the model run on."""

    def advice(share: float, at_start: float, setting: str) -> str:
        if start and ran_on(row, start, share, at_start):
            return (
                f"{start['name']} had {at_start:.0%}, so training caused this and may have broken "
                "the model. Read its replies and its loss curve, and try a lower learning rate."
            )
        return f"Raise {setting}."

    name, benchmark, before = row["name"], row["benchmark"], start or {}
    if (share := row["truncated"]) >= TOO_MANY_CUT_OFF:
        fate = "count as wrong" if measure_in(row) is ACCURACY else "earn no reward"
        yield (
            f"{share:.0%} of {name}'s replies on {benchmark} were cut off and {fate}, "
            "which distorts comparisons with it. "
        ) + advice(share, before.get("truncated", 0), "evaluation.max_new_tokens")
    # A rival that has too little room is too easy to beat.
    if (share := row.get("rival", {}).get("truncated", 0)) >= TOO_MANY_CUT_OFF > row["truncated"]:
        yield (
            f"With its rival prompt, {share:.0%} of {name}'s replies on {benchmark} were cut off, "
            "which flatters gains over that prompt. Raise evaluation.max_new_tokens."
        )
    if (share := _context_full(row)) >= TOO_MANY_CUT_OFF:
        yield f"{share:.0%} of {name}'s episodes on {benchmark} filled their context. " + advice(
            share, _context_full(before), "the environment's max_episode_tokens"
        )


def gain_with_length(row: Row, start: Row) -> Iterator[str]:
    result, left = headline(row), row.get("gain_at_equal_length")
    per_token = parts(row).get("per_token") if result.measure is PREFERENCE else None
    if result.direction > 0 and per_token and per_token.direction <= 0:
        yield (
            f"{row['name']}'s gain on {row['benchmark']} may go with length: if the replies are "
            f"ranked by their log-ratio per token, the gain is {per_token.gained} and not clear."
        )
    if result.direction <= 0 or not left:
        return
    # Far from the lengths that were seen, the estimate alone says little.
    is_mostly_length = left["value"] < result.gain / 2 and left["high"] < result.gain
    if is_mostly_length or (left["low"] <= 0 and left["value"] < result.gain):
        goes = "goes" if is_mostly_length else "may go"
        yield (
            f"{row['name']}'s gain on {row['benchmark']} {goes} with length: its replies went from "
            f"{start['length']:.0f} to {row['length']:.0f} tokens, and at equal length the gain is "
            f"{result.measure.difference(**left)} {result.measure.unit}, against "
            f"{result.amount(result.gain, '+')} in all."
        )


def shallow_gains(row: Row) -> Iterator[str]:
    result = headline(row)
    for key, fault in _SHALLOW_GAINS.items():
        if result.direction > 0 and row[key] > result.gain / 2:
            yield (
                f"{result.amount(row[key])} of {row['name']}'s {result.amount(result.gain)} "
                f"{result.measure.unit} on {row['benchmark']} were won where {row['start']} "
                f"{fault}. That part may be only a change of style."
            )


def losses(students: Sequence[Row]) -> Iterator[str]:
    gained = {row["name"]: row["benchmark"] for row in students if headline(row).direction > 0}
    for row in students:
        if (result := headline(row)).direction < 0 and row["name"] in gained:
            unit = "points of accuracy" if result.measure is ACCURACY else result.measure.unit
            yield (
                f"{row['name']} pays for its gain on {gained[row['name']]} with "
                f"{result.amount(-result.gain)} {unit} on {row['benchmark']}."
            )


def has_one_seed(rows: Sequence[Row]) -> bool:
    return any(row["role"] == "student" and row["seeds"] == 1 for row in rows)


def interval_notes(rows: Sequence[Row]) -> Iterator[str]:
    """What the intervals cover, and why they may be wide."""
    for row in {row["benchmark"]: row for row in rows}.values():
        if (distinct := row.get("distinct_problems", row["problems"])) < row["problems"]:
            yield (
                f"The {row['problems']:,} problems of {row['benchmark']} count as {distinct:,} in "
                "the intervals, because some are near-duplicates."
            )
    seeds = {row["seeds"] for row in rows if row["role"] == "student"}
    if has_one_seed(rows):
        yield ONE_SEED
    if 2 in seeds:
        yield "Two seeds say little about seed noise, which widens the intervals. Add a third."
    for teacher in dict.fromkeys(name for row in rows for name in row.get("shared_teachers", ())):
        arms = dict.fromkeys(r["name"] for r in rows if teacher in r.get("shared_teachers", ()))
        yield (
            f"Several seeds of {', '.join(arms)} share one run of {teacher}, so their intervals "
            "leave out that teacher's luck. With `seed: each`, a teacher is trained for each of "
            "`seeds`, though repeats, traces and mined data still come from one run."
        )
    counts = {row.get("corrected_for") for row in rows if "gain" in row}
    if None in counts:
        yield (
            "An earlier version wrote this report, and did not correct its gains for their "
            "number, so some may be chance. `dvc repro` writes it again."
        )
    elif (count := max(filter(None, counts), default=1)) > 1:
        yield (
            f"The intervals on all {count:,} gains and differences are widened to hold at once, "
            "so the chance that this report finds any difference that is not there is at most 5%."
        )


def _context_full(row: Row) -> float:
    return float(row.get("episodes", {}).get("context_full", 0))


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
