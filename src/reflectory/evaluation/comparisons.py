"""Paired differences between any two models or arms."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from reflectory.evaluation.statistics import paired_gain, problems_needed
from reflectory.evaluation.summary import Subject

# Differences below a point are not worth a larger test set, so none is sized for them.
SMALLEST_OF_INTEREST = 0.01


def all_comparisons(subjects: Sequence[Subject]) -> list[dict[str, Any]]:
    """Each pair of trained ones on each benchmark, the better first, corrected for their number."""
    trained, rows = [subject for subject in subjects if subject.start], []
    for benchmark in subjects[0].responses[0]:
        ranked = sorted(trained, key=lambda subject: -subject.scores[benchmark].mean())
        pairs = list(combinations(ranked, 2))
        rows += [compare(first, second, benchmark, len(pairs)) for first, second in pairs]
    return rows


def compare(first: Subject, second: Subject, benchmark: str, comparisons: int) -> dict[str, Any]:
    """Both must have answered the same problems."""
    scores = first.scores[benchmark], second.scores[benchmark]
    plain, corrected = paired_gain(*scores), paired_gain(*scores, comparisons)
    row = {
        "first": first.name,
        "second": second.name,
        "benchmark": benchmark,
        "problems": scores[0].shape[1],
        "difference": plain.value,
        "low": plain.low,
        "high": plain.high,
        "corrected_for": comparisons,
        "corrected_low": corrected.low,
        "corrected_high": corrected.high,
        "single_seed": [s.name for s in (first, second) if s.start and len(s.responses) == 1],
    }
    if corrected.low <= 0 <= corrected.high:
        size = max(abs(plain.value), SMALLEST_OF_INTEREST)
        row |= {"sought": size, "problems_needed": problems_needed(*scores, size, comparisons)}
    return row
