"""Comparisons that a recipe names beforehand, as a Markdown table."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import Field

from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.rows import Row
from reflectory.evaluation.report.tables import markdown
from reflectory.settings import Settings

EACH_ALONE = (
    "Each claim was named before the run and is tested on its own, with 95% intervals. They are "
    "narrower than the report's, and a claim with no effect behind it passes about 1 time in 40."
)


class Claim(Settings):
    """A comparison that is named beforehand."""

    says: str
    """The claim as a sentence, for the table of claims."""
    benchmark: str
    """The benchmark on which the claim is measured."""
    beats: tuple[str, ...] = Field(min_length=1)
    """The models or arms that the arm is claimed to beat. The control is compared with the first of
    them."""
    control: str
    """The name of an arm that is the same, except that it lacks what should make the method
    work."""
    control_has: str
    """A few words on what the control arm has instead."""


def claims_table(
    claims: Mapping[str, Claim], subjects: Sequence[EvaluatedModel], rows: Sequence[Row]
) -> str:
    by_name = {subject.name: subject for subject in subjects}
    costs = {row["name"]: row["cost"] for row in rows if "cost" in row}

    def cells(arm: str, claim: Claim) -> list[str]:
        scores = by_name[arm].scores[claim.benchmark]
        measure = scores.measure

        def lead(name: str, other: str) -> str:
            sides = by_name[name].beside(by_name[other]), by_name[other].beside(by_name[name])
            ours, theirs = (side.scores[claim.benchmark] for side in sides)
            found = ours.gain_over(theirs)
            return f"{measure.difference(found.value, found.low, found.high)} over `{other}`"

        own = costs[arm]
        spent = (
            f"{own[f'tokens/{kind}'] / 1000:,.0f}k {kind}"
            for kind in ("sampled", "scored", "trained")
        )
        replies = (
            fmean(a.tokens for a in by_name[n].attempts(claim.benchmark))
            for n in (arm, claim.beats[0])
        )
        untrained = "none; {:.1f} in a reply, against {:.1f}".format(*replies)
        return [
            f"`{by_name[arm].method}`",
            claim.says,
            f"`{arm}`: {measure.level(scores.value)} on `{claim.benchmark}`",
            "; ".join(lead(arm, baseline) for baseline in claim.beats),
            f"{claim.control_has}: {lead(claim.control, claim.beats[0])}",
            ", ".join(part for part in spent if part[0] != "0") or untrained,
        ]

    heads = ["Method", "Claim", "Arm", "Difference", "Control", "Tokens of a run"]
    table = markdown(heads, [cells(arm, claim) for arm, claim in claims.items()])
    return f"{table}\n\n{EACH_ALONE}"
