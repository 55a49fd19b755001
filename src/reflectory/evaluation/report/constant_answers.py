"""What a model would score on a benchmark of labels if it always gave the commonest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from reflectory.evaluation.report.rows import Row
from reflectory.tasks.labels import are_labels
from reflectory.tasks.problems import Attempt


def commonest_label(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """The key `commonest_label` of a row, if its answers are labels."""
    answers = [*{attempt.problem_id: attempt.answer for attempt in attempts}.values()]
    if any(attempt.dialogue for attempt in attempts) or not are_labels(answers):
        return {}
    [(label, count)] = Counter(filter(None, answers)).most_common(1)
    return {"commonest_label": {"label": label, "share": count / len(answers)}}


def constant_answers(rows: Sequence[Row]) -> Iterator[str]:
    """A gain over a poor start may be no more than learning which label is common."""
    labelled = [row for row in rows if "commonest_label" in row and "start" in row]
    for benchmark, found in {row["benchmark"]: row["commonest_label"] for row in labelled}.items():
        own = (row for row in labelled if row["benchmark"] == benchmark)
        if names := [row["name"] for row in own if row["low"] <= found["share"]]:
            yield (
                f"Always answering {found['label']!r} would get {found['share']:.1%} on "
                f"{benchmark}. {', '.join(names)} {'is' if len(names) == 1 else 'are'} not clearly "
                "better than that."
            )
