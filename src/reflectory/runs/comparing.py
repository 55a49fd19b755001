"""`reflectory.compare`, with the interval that the report gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from reflectory.engine.loading.precision import Precision
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import figures
from reflectory.evaluation.comparisons import Comparisons
from reflectory.evaluation.scores import Scores
from reflectory.runs.evaluating import EvaluationKeys, EvaluationResult, evaluate
from reflectory.runs.grading import RewardLike
from reflectory.runs.models import (
    BackendLike,
    ModelLike,
    model_folder,
    name_of,
)
from reflectory.runs.output import read_record
from reflectory.runs.problems import Problems
from reflectory.tasks.graders.base import MeasureName
from reflectory.tasks.measures import MEASURES, SCORE, needs_score


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. In accuracy or win rate, a gain of 0.05 is five points."""

    measure: str
    """What the problems are judged by, as in the result of `evaluate`. It is `score` in place of
    `accuracy` if that hides most of how a reward function's scores differ."""
    gain: float
    """The model's value less the baseline's. It is established only if `low` is above 0."""
    low: float
    """The lower end of the gain's 95% interval, which pairs the two problem by problem."""
    high: float
    """The upper end of that interval."""
    value: float
    """The model's result by that measure."""
    baseline_value: float
    """The baseline's result by that measure."""
    accuracy: float
    """The model's accuracy."""
    baseline_accuracy: float
    """The baseline's accuracy."""
    problems: int
    """How many problems both were tested on."""
    over_rival: float | None = None
    """If the baseline has a rival prompt, the smaller of the gains over it with and without that
    prompt. The model is shown to beat a prompt only if `over_rival_low` is above 0."""
    over_rival_low: float | None = None
    """The lower end of that gain's interval. Both intervals are then widened to hold at once."""
    over_rival_high: float | None = None
    """The upper end of that interval."""

    def __str__(self) -> str:
        measure, doubt = MEASURES[self.measure], self.high - self.low
        ours, theirs = (measure.level(x, doubt) for x in (self.value, self.baseline_value))
        gain, low, high = (measure.number(x, doubt, "+") for x in (self.gain, self.low, self.high))
        said = (
            f"{measure.title.capitalize()} {ours} against {theirs} on {self.problems:,} problems: "
            f"a gain of {gain}{' points' * measure.is_share} (95% interval {low} to {high})"
        )
        if self.over_rival is None or self.over_rival_low is None or self.over_rival_high is None:
            return said
        finding = "It is not shown to be any better than a prompt"
        if self.over_rival_low > 0:
            finding = "It also beats the baseline's best prompt"
        elif self.over_rival_high < 0:
            finding = "The baseline's best prompt is clearly better"
        lead = measure.difference(self.over_rival, self.over_rival_low, self.over_rival_high)
        return f"{said}. {finding}: its gain over that is {lead}{' points' * measure.is_share}"


def compare(
    model: ModelLike | EvaluationResult | Sequence[ModelLike | EvaluationResult],
    baseline: ModelLike | EvaluationResult | Sequence[ModelLike | EvaluationResult],
    problems: Problems | None = None,
    reward: RewardLike = None,
    *,
    measure: MeasureName | None = None,
    start: ModelLike | None = None,
    rivals_from: Problems | None = None,
    rivals: Mapping[str, Any] | None = None,
    chat: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    backend: BackendLike = None,
    **evaluation: Unpack[EvaluationKeys],
) -> Comparison:
    """How much better a model is than a baseline, with the paired 95% interval.

    Give two results of `evaluate`, or give two models and the problems to evaluate them on. The
    interval is the one that a workspace's report gives when this is its only comparison.

    Args:
        model: A result of `evaluate`, or a model. Give a list, with one for each training seed,
            for an interval that covers the variation between seeds too.
        baseline: What it is compared with, in any of the same forms.
        problems: The test problems, if a model is yet to be evaluated. The remaining arguments
            are then passed to `evaluate` with them.
        start: For pairs and thumbs, the start that both sides are measured against. By default it
            is the model's own if `train` saved that, and otherwise the baseline.
        rivals_from: Training problems, with which the baseline is also given its best rival
            prompt. A baseline that was evaluated with them has that already.
    """
    sides = [list(side) if isinstance(side, list | tuple) else [side] for side in (model, baseline)]
    if not all(sides):
        raise ReflectoryError("`compare` was given an empty list.")
    asks_rival = rivals_from is not None or rivals is not None
    if asks_rival and any(isinstance(one, EvaluationResult) for one in sides[1]):
        raise ReflectoryError(
            "The baseline is evaluated already. Give `rivals_from` to `evaluate`."
        )
    if all(isinstance(one, EvaluationResult) for side in sides for one in side):
        if problems is not None or reward is not None or evaluation or chat or measure or start:
            raise ReflectoryError("Both sides are evaluated already, so give `compare` only them.")
    elif problems is None:
        raise ReflectoryError("`compare` needs `problems`, unless both sides come from `evaluate`.")
    rows = list(problems) if isinstance(problems, Iterator) else problems  # it is read twice
    train = list(rivals_from) if isinstance(rivals_from, Iterator) else rivals_from
    if start is None and not any(isinstance(side[0], EvaluationResult) for side in sides):
        is_ours = read_record(model_folder(name_of(sides[0][0]))).get("start")
        start = None if is_ours else name_of(sides[1][0], "baseline")

    def result_of(one: Any, is_baseline: bool) -> EvaluationResult:
        nonlocal start
        if not isinstance(result := one, EvaluationResult):
            assert rows is not None
            result = evaluate(
                one,
                rows,
                reward,
                measure=measure,
                start=start,
                rivals_from=train if is_baseline else None,
                rivals=rivals if is_baseline else None,
                chat=chat,
                precision=precision,
                backend=backend,
                **evaluation,
            )
        start = start or result.conditions.get("start")
        return result

    ours, theirs = ([result_of(one, side is sides[1]) for one in side] for side in sides)
    for other in [*ours[1:], *theirs]:
        if differing := [k for k, v in ours[0].conditions.items() if other.conditions.get(k) != v]:
            raise ReflectoryError(
                f"The evaluations of {ours[0].model} and {other.model} differ in their "
                f"{', '.join(differing)}, so they cannot be compared. Evaluate both in one way."
            )
    replies = [reply for result in (*ours, *theirs) for reply in result.replies]
    is_open = all(result.has_open_measure for result in (*ours, *theirs))
    by = SCORE if is_open and needs_score(replies) else None
    first, second = (Scores.of(*(r.replies for r in side), measure=by) for side in (ours, theirs))
    scores = {"model": {"test": first}, "baseline": {"test": second}}
    prompted = [result.rival.replies for result in theirs if result.rival]
    of_rival = {"test": Scores.of(*prompted, measure=by)} if prompted else {}
    made = Comparisons(scores, {"model": "baseline"}, {"baseline": of_rival})
    gain = made.difference("model", "baseline", "test")
    lead = made.over_rival("model", "test") if prompted else None
    accuracy, baseline_accuracy = (
        figures([reply for result in side for reply in result.replies])["accuracy"]
        for side in (ours, theirs)
    )
    return Comparison(
        measure=first.measure.name,
        gain=gain.value,
        low=float(gain.low),
        high=float(gain.high),
        value=first.value,
        baseline_value=second.value,
        accuracy=accuracy,
        baseline_accuracy=baseline_accuracy,
        problems=first.problems,
        over_rival=lead.value if lead else None,
        over_rival_low=float(lead.low) if lead else None,
        over_rival_high=float(lead.high) if lead else None,
    )
