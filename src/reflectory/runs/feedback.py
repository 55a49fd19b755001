"""Pairs and thumbs that are given to `reflectory.train` as its `problems`."""

import json

from reflectory.errors import ReflectoryError
from reflectory.methods.arms import Arm
from reflectory.methods.repair.dpo import Dpo
from reflectory.mining.pairs import Feedback
from reflectory.runs.problems import left_out
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.feedback import NO_LABEL, replies_in
from reflectory.tasks.reading.fields import Columns, Finder
from reflectory.tasks.reading.values import Unusable
from reflectory.tasks.reading.verdicts import ratings_in


def with_feedback(problems: list[Problem], arm: Arm) -> list[Problem]:
    """Each problem with the replies in its row, if a method of the arm names no other source."""
    methods = [m.name for _, m in arm.blocks() if isinstance(m, Dpo) and m.reads_own_rows]
    if not methods:
        return problems
    kept: list[Problem] = []
    faults = []
    rows = [json.loads(problem.row or "{}") for problem in problems]
    ratings = dict.fromkeys(ratings_in(Finder(Columns()), rows))
    for problem, row in zip(problems, rows, strict=True):
        try:
            kept.append(Feedback.on(problem, *replies_in(row | ratings)))
        except Unusable as reason:
            faults.append((str(reason), repr(problem.question[:60])))
    if not kept and all(reason == NO_LABEL for reason, _ in faults):
        raise ReflectoryError(
            f"{methods[0]} finds nothing to learn from in `problems`. Give rows with `prompt`, "
            "`chosen` and `rejected`, or with `prompt`, `completion` and a `label` of true or "
            "false. Or name a folder in the method's `pairs` or `traces`."
        )
    left_out(faults, len(problems), "problems")
    return kept
