"""What a probe found about an arm's premises. Findings explain a verdict, and do not decide it."""

from dataclasses import dataclass, replace
from typing import Literal

from reflectory.evaluation.statistics import Estimate

Leaning = Literal["for", "against", "neither"]

MIN_PROBLEMS = 8  # that a finding or a verdict must rest on
FIX_THE_GRADER = "Mend the grader first: the stage's log gives the first cause."


@dataclass(frozen=True)
class Finding:
    name: str
    estimate: Estimate | None  # None if there was nothing to measure it on
    problems: int
    advice: str
    leaning: Leaning | None = None  # None if it speaks neither for the arm nor against it


def side_of(estimate: Estimate, no_effect: float) -> Leaning:
    """The only threshold is that the 95% interval leaves out what chance would give."""
    if estimate.low > no_effect:
        return "for"
    return "against" if estimate.high < no_effect else "neither"


def unless_too_few(finding: Finding, remedy: str) -> Finding:
    """On a handful of problems it keeps its figures, but gives no advice and takes no side."""
    if not finding.problems or finding.problems >= MIN_PROBLEMS:
        return finding
    advice = f"Advice takes at least {MIN_PROBLEMS} problems. {remedy}"
    return replace(finding, advice=advice, leaning=finding.leaning and "neither")
