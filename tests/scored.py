"""Tested models whose replies have given scores."""

from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.tasks.problems import Attempt


def exam(scores, measure="score", tokens=None, parts=None):
    return [
        Attempt(
            *(f"{n:04}", "Q", "", "R", bool(score >= 1), False),
            tokens=5 if tokens is None else int(tokens[n]),
            score=float(score),
            measure=measure,
            parts=parts[n] if parts else {},
        )
        for n, score in enumerate(scores)
    ]


def subjects(start, history=(), **arms):
    """`base` with these attempts at `exam`, and each arm with a list of them for each seed."""
    trained = [
        EvaluatedModel(
            *(name, "student", [{"exam": run} for run in runs], "grpo", "base"),
            histories={f"{name}-{seed}": history for seed in range(len(runs))},
        )
        for name, runs in arms.items()
    ]
    return [EvaluatedModel("base", "start", [{"exam": start}]), *trained]
