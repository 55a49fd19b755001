"""What the report says of rival prompts."""

from collections.abc import Iterator, Sequence

from reflectory.evaluation.report.rows import Row, headline, measure_in, rival_of
from reflectory.tasks.measures import PREFERENCE

_REQUESTS = {
    "brief": "a request to be brief",
    "working": "a request to show the working",
    "labels": "a list of the labels",
}


def in_words(rival: Row) -> str:
    """A prompt, from the `rival` of a start's row."""
    name, count = rival["name"].removesuffix("_with_examples"), rival["examples"]
    examples = f"{count} solved example{'s' * (count > 1)}" if count else ""
    examples += " with no working" * (name == "bare_answers")
    request = _REQUESTS.get(name, f"the instruction `{name}`")
    return " and ".join(filter(None, [examples, request if rival["instruction"] else ""]))


def how_chosen(rival: Row) -> str:
    if not rival["validation"]:
        return "It was compared with no other prompt."
    counts = rival.get("chosen_on", {}).items()
    kinds = [f"{count} {kind} problem{'s' * (count > 1)}" for kind, count in counts if count]
    return f"It did best on {' and '.join(kinds) or 'problems that are not in the test'}."


def against_rival(row: Row, start: Row) -> str:
    """What follows the sentence on an arm's gain, if its start has a rival."""
    result, rival = headline(row), rival_of(start)
    if not (rival and (lead := result.over_best_prompt)):
        return ""
    figures = f"{lead.gained} {lead.measure.unit}"
    best = f"{start['name']} with its best prompt"
    if lead.direction > 0:
        return f" It also beats {best}: {figures}."
    if rival.value <= headline(start).value:
        over_both = f"gain over the better of the two prompts is {figures}"
        if result.direction <= 0:
            return f" The rival prompt did not help, and the arm's {over_both}."
        return (
            " That gain is over the plain prompt. The rival prompt scored no higher than the plain "
            f"one, but the arm's lead over it could be chance, so its {over_both}."
        )
    if lead.direction < 0:
        return f" A prompt is clearly better: the arm's gain over {best} is {figures}."
    return f" It is not shown to be any better than a prompt: its gain over {best} is {figures}."


def best_prompts(rows: Sequence[Row]) -> Iterator[str]:
    """Of the students' starts, or of every model if there are no students."""
    starts = {row["start"] for row in rows if row["role"] == "student"}
    for row in rows:
        if (rival := rival_of(row)) and (row["name"] in starts or not starts):
            plain, described = headline(row), row["rival"]
            found = "the best" if described["validation"] else "the only one tried"
            helps = "" if rival.value > plain.value else ", so it did not help on this test"
            yield (
                f"Of {row['name']}'s rival prompts for {row['benchmark']}, {found} has "
                f"{in_words(described)}. It gets {rival.level}, against {plain.level} without "
                f"it{helps}."
            )


def missing_rivals(rows: Sequence[Row]) -> Iterator[str]:
    """Only a clear gain needs the warning. No prompt can change how a start ranks pairs."""
    if starts := dict.fromkeys(
        row["start"]
        for row in rows
        if row["role"] == "student" and measure_in(row) is not PREFERENCE
        if headline(row).direction > 0 and "over_rival" not in row
    ):
        yield (
            f"No rival prompt was tested for {' or '.join(starts)}, so a better prompt may gain as "
            "much as training did."
        )
