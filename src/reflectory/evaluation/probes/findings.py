"""What a probe found, and the verdict that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from reflectory.evaluation.statistics import Estimate

Leaning = Literal["for", "against", "neither"]
Verdict = Literal["promising", "harmful", "mixed", "no_sign", "not_probed"]

MIN_PROBLEMS = 8  # that a finding must rest on to give advice

VERDICTS: dict[Verdict, str] = {
    "promising": "Its signal looks worth training on.",
    "harmful": "Its signal points the wrong way. Do not train on it.",
    "mixed": "One of its signals helps and another harms. Try it without the harmful one.",
    "no_sign": "Nothing shows that its signal would help.",
    "not_probed": "It imitates written solutions, or has no answers to check: there is no verdict.",
}


@dataclass(frozen=True)
class Finding:
    name: str
    estimate: Estimate | None  # None if there was nothing to measure it on
    problems: int
    advice: str
    leaning: Leaning | None = None  # None has no say in the verdict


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


def verdict_on(findings: Sequence[Finding]) -> Verdict:
    leanings = {finding.leaning for finding in findings} - {None}
    if "for" in leanings:
        return "mixed" if "against" in leanings else "promising"
    if "against" in leanings:
        return "harmful"
    return "no_sign" if leanings else "not_probed"
