"""What a strategy spent, what it did to its drafts, and how it fares beside a vote."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from reflectory.evaluation.report.rows import Row, headline, measure_in
from reflectory.evaluation.report.tables import markdown
from reflectory.evaluation.scores import Scores
from reflectory.evaluation.statistics import Standard
from reflectory.tasks.measures import ACCURACY
from reflectory.tasks.model_calls import DEPTH, VOTE, paid_for
from reflectory.tasks.problems import Attempt

Runs = Sequence[Sequence[Attempt]]  # for each seed, attempts at the same problems

LIKE_COST = 0.9  # the least share of a strategy's tokens that a vote must have had
OFTEN_UNUSABLE = 0.25  # of the problems
ALL_AT_ONCE = (
    "The intervals are the report's, which hold all at once 95 times in 100. The gain over a vote "
    "is the smaller of those over the vote and over the start."
)


def is_a_vote(runs: Runs) -> bool:
    return {call.role for call in runs[0][0].calls} == {VOTE}


def summarise_strategy(runs: Runs) -> dict[str, Any]:
    """The key `strategy` of a row. The shares are of all the replies."""
    attempts = [attempt for run in runs for attempt in run]
    drafts = Scores.of(*([attempt.draft for attempt in run] for run in runs))
    ends = ((drafts.measure.of(one.draft), drafts.measure.of(one)) for one in attempts)
    changes = [last - first for first, last in ends if first is not None and last is not None]
    found = {
        "calls": fmean(len(paid_for(attempt.calls)) for attempt in attempts),
        "tokens": _tokens(runs),
        "unusable": fmean(any(call.unusable for call in attempt.calls) for attempt in attempts),
        "draft": drafts.value,
        "repaired": fmean([change > 0 for change in changes] or [0]),
        "broke": fmean([change < 0 for change in changes] or [0]),
    }
    if any(call.role == DEPTH for attempt in attempts for call in attempt.calls):
        return found | {"looks_ahead": True}
    if not is_a_vote(runs):
        return found
    return found | {"votes": [[_tokens(own), Scores.of(*own).value] for own in _smaller(runs)]}


def against_vote(
    runs: Runs, votes: Runs, voter: str, plain: Scores, standard: Standard
) -> dict[str, Any]:
    """Its gain over the smallest vote that wrote as many tokens, or else over the whole vote.

    A few samples can be worse than one greedy reply, so the start's `plain` result counts too.
    """
    spent, sizes = _tokens(runs), _smaller(votes)
    size = next((n for n, own in enumerate(sizes, 1) if _tokens(own) >= spent), len(sizes))
    theirs = Scores.of(*sizes[size - 1])
    lead = Scores.of(*runs).gain_over_best(theirs, plain, standard=standard)
    return {
        "name": voter,
        "samples": size,
        "tokens": _tokens(sizes[size - 1]),
        "value": theirs.value,
        **{"gain": lead.value, "gain_low": lead.low, "gain_high": lead.high},
    }


def _smaller(votes: Runs) -> list[Runs]:
    """What the vote came to after one reply, after two, and so on."""
    sizes = range(1, len(votes[0][0].calls) + 1)
    return [[[attempt.after_calls(size) for attempt in run] for run in votes] for size in sizes]


def _tokens(runs: Runs) -> float:
    return fmean(sum(call.tokens for call in paid_for(a.calls)) for run in runs for a in run)


def over_vote(row: Row) -> str:
    if not (vote := row["strategy"].get("vote")):
        return ""
    return measure_in(row).difference(vote["gain"], vote["gain_low"], vote["gain_high"])


def strategies_table(rows: Sequence[Row]) -> str:
    """As Markdown, or nothing if no arm is a strategy."""

    def cells(row: Row) -> list[str]:
        own, result = row["strategy"], headline(row)
        beside = ""
        if vote := own.get("vote"):
            beside = f"{over_vote(row)} (a vote of {vote['samples']}, {vote['tokens']:.0f} tokens)"
        return [
            f"`{row['method']}`",
            f"`{row['name']}`: {result.level} on `{row['benchmark']}`",
            f"{result.gained} over `{row['start']}`",
            beside,
            f"{own['tokens']:.0f} in {own['calls']:.1f} calls",
            *(
                "" if "looks_ahead" in own else f"{own[share]:.0%}"
                for share in ("repaired", "broke")
            ),
            f"{own['unusable']:.0%}",
        ]

    heads = ["Method", "Arm", "Over its start", "Over a vote at like cost", "Tokens written"]
    heads += ["Drafts made better", "Made worse", "A call was unusable"]
    found = [cells(row) for row in rows if "strategy" in row and "start" in row]
    return f"{markdown(heads, found)}\n\n{ALL_AT_ONCE}" if found else ""


def strategy_notes(row: Row, start: Row) -> Iterator[str]:
    if not (own := row.get("strategy")) or row["extra_context"]:
        return  # an instruction costs no further call
    name, measure = row["name"], measure_in(row)
    has_drafts = "looks_ahead" not in own
    if "episodes" in row and has_drafts:
        yield (
            f"On {row['benchmark']}, {name} may start an episode again or undo an action. A plain "
            "model cannot, and a real task may not allow it."
        )
    if "votes" in own:
        return
    better, worse = ("repaired", "broke") if measure is ACCURACY else ("improved on", "worsened")
    changed = (
        f"It {better} its first draft in {own['repaired']:.0%} of the replies, and {worse} it in "
        f"{own['broke']:.0%}. "
    )
    yield (
        f"On {row['benchmark']}, {name} writes {own['tokens']:.0f} tokens for a problem, where "
        f"{start['name']} writes {start['length']:.0f}. {changed * has_drafts}"
        f"{_beside_the_vote(row)}"
    )
    if own["unusable"] >= OFTEN_UNUSABLE:
        yield (
            f"In {own['unusable']:.0%} of its replies on {row['benchmark']}, {name} had to do "
            "without a call that was cut off or could not be read, so its result may understate "
            "its method. Read its calls. It may need a larger model, or a higher "
            "evaluation.max_new_tokens."
        )


def _beside_the_vote(row: Row) -> str:
    own = row["strategy"]
    if not (vote := own.get("vote")):
        return (
            "More samples might do as well for those tokens. To find out, add an arm with "
            f"`method: majority_vote` and `start: {row['start']}`."
        )
    finding = "is not shown to be any better than"
    if vote["gain_low"] > 0:
        finding = "beats"
    elif vote["gain_high"] < 0:
        finding = "is clearly worse than"
    said = (
        f"It {finding} the better of one plain reply and a majority vote of {vote['samples']}, "
        f"which writes {vote['tokens']:.0f}: {over_vote(row)} {measure_in(row).unit}."
    )
    if vote["tokens"] >= LIKE_COST * own["tokens"]:
        return said
    needed = -(-own["tokens"] * vote["samples"] // max(vote["tokens"], 1))
    return f"{said} For a vote at like cost, give {vote['name']} `samples: {needed:.0f}`."
