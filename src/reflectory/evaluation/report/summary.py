"""From every model's responses to rows of results."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from reflectory.evaluation.benchmarks import figures, graded, pass_at_each_k
from reflectory.evaluation.comparisons import Comparisons
from reflectory.evaluation.drift import summarise_drift
from reflectory.evaluation.equal_length import gain_at_equal_length
from reflectory.evaluation.reflections import summarise_reflections
from reflectory.evaluation.report.changes import gain_where, misses_format
from reflectory.evaluation.report.constant_answers import commonest_label
from reflectory.evaluation.report.costs import curves_against_cost, own_cost
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.judges import reward_trend
from reflectory.evaluation.report.simulators import steps_taken
from reflectory.evaluation.report.strategies import against_vote, is_a_vote, summarise_strategy
from reflectory.evaluation.report.symptoms import symptoms, without_false_alarms
from reflectory.evaluation.scores import Scores
from reflectory.evaluation.statistics import ALONE, Standard, pooled_seed_noise, problems_needed
from reflectory.tasks.measures import ACCURACY, PREFERENCE, Measure, parts_of
from reflectory.tasks.problems import UNFINISHED

# Differences below a hundredth of the scores' span are not worth a larger test set.
SMALLEST_OF_INTEREST = 0.01


def comparisons_of(subjects: Sequence[EvaluatedModel]) -> Comparisons:
    starts = {subject.name: subject.start for subject in subjects if subject.start}
    rivals = {subject.name: subject.rival.scores for subject in subjects if subject.rival}
    scores = {subject.name: subject.scores for subject in subjects}
    votes = [_voter(one, subjects, benchmark) for one in subjects for benchmark in one.scores]
    return Comparisons(scores, starts, rivals, further_pairs=sum(map(bool, votes)))


def _voter(
    arm: EvaluatedModel, subjects: Sequence[EvaluatedModel], benchmark: str
) -> EvaluatedModel | None:
    """For any other strategy, the largest majority vote of the same start."""

    def calls(one: EvaluatedModel) -> int:
        return len(one.responses[0][benchmark][0].calls)

    if not (arm.start and calls(arm)) or is_a_vote(arm.runs_on(benchmark)):
        return None
    votes = (s for s in subjects if s.start == arm.start and is_a_vote(s.runs_on(benchmark)))
    return max(votes, key=calls, default=None)


def result_rows(subjects: Sequence[EvaluatedModel]) -> list[dict[str, Any]]:
    by_name, comparisons = {subject.name: subject for subject in subjects}, comparisons_of(subjects)
    rows = [
        _row(subject, benchmark, by_name.get(subject.start or ""), comparisons)
        for subject in subjects
        for benchmark in subject.responses[0]
    ]
    for row in (row for row in rows if "strategy" in row):
        arm, benchmark = by_name[row["name"]], row["benchmark"]
        if voter := _voter(arm, subjects, benchmark):
            standard = comparisons.standard(arm.name, voter.name, benchmark)
            plain = by_name[row["start"]].scores[benchmark]
            both = arm.runs_on(benchmark), voter.runs_on(benchmark)
            row["strategy"]["vote"] = against_vote(*both, voter.name, plain, standard)
    return without_false_alarms(rows)


def pair_rows(subjects: Sequence[EvaluatedModel]) -> list[dict[str, Any]]:
    """Each pair of trained ones on each benchmark, the better first."""
    by_name, comparisons = {subject.name: subject for subject in subjects}, comparisons_of(subjects)
    return [
        pair_row(
            by_name[first],
            by_name[second],
            benchmark,
            comparisons.standard(first, second, benchmark),
            comparisons.count,
        )
        for first, second, benchmark in comparisons.pairs()
    ]


def pair_row(
    first: EvaluatedModel, second: EvaluatedModel, benchmark: str, standard: Standard, count: int
) -> dict[str, Any]:
    """One of `count` comparisons. Both must have answered the same problems."""
    ours, theirs = first.beside(second).scores[benchmark], second.beside(first).scores[benchmark]
    found = ours.gain_over(theirs, standard)
    row = {
        "first": first.name,
        "second": second.name,
        "benchmark": benchmark,
        "measure": ours.measure.name,
        "problems": ours.problems,
        "difference": found.value,
        "low": found.low,
        "high": found.high,
        "corrected_for": count,
        "corrected_low": found.low,
        "corrected_high": found.high,
        "single_seed": [s.name for s in (first, second) if s.start and len(s.responses) == 1],
    }
    if found.low <= 0 <= found.high:
        span = ours.span_with(theirs)
        size = max(abs(found.value), SMALLEST_OF_INTEREST * span)
        needed = problems_needed(ours.least, theirs.least, size, standard, span)
        row |= {"sought": size, "problems_needed": needed}
    return row


def _row(
    subject: EvaluatedModel, benchmark: str, start: EvaluatedModel | None, comparisons: Comparisons
) -> dict[str, Any]:
    runs = subject.runs_on(benchmark)
    scores, start = subject.scores[benchmark], start and start.beside(subject)
    overall, rates = figures(subject.attempts(benchmark)), [*map(pass_at_each_k, runs)]
    rival = start.rival if start and start.rival and benchmark in start.rival.scores else None
    baselines = [side for side in (start, rival) if side]
    standard = comparisons.standard(subject.name, start.name, benchmark) if start else ALONE
    headline = of_accuracy = _estimates(scores, [b.scores[benchmark] for b in baselines], standard)
    if scores.measure not in (ACCURACY, PREFERENCE):
        of_accuracy = _aside(ACCURACY, subject, baselines, benchmark)
    parts = parts_of(subject.attempts(benchmark))
    row: dict[str, Any] = {
        "name": subject.name,
        "role": subject.role,
        "benchmark": benchmark,
        "measure": scores.measure.name,
        "headline": headline,
        "accuracy": of_accuracy["value"],
        **{key: value for key, value in of_accuracy.items() if key != "value"},
        "parts": {k: _aside(part, subject, baselines[:1], benchmark) for k, part in parts.items()},
        "score": overall["score"],
        "grading_faults": overall["grading_faults"],
        "truncated": overall["truncated"],
        "length": overall["length"],
        "seeds": len(runs),
        "runs": list(subject.histories) or [subject.tested_as or subject.name],
        "problems": scores.problems,
        "distinct_problems": scores.distinct_problems,
        "samples": max(rates[0]),
        "pass_at": {str(k): fmean(rate[k] for rate in rates) for k in rates[0]},
    }
    if any(attempt.candidates for attempt in subject.attempts(benchmark)):
        row["reflection"] = summarise_reflections(graded(subject.attempts(benchmark)))
    if runs[0][0].calls:
        row["strategy"] = summarise_strategy(runs)
    if scores.measure is ACCURACY:
        row |= commonest_label(runs[0])
    if "turns" in overall:
        row["episodes"] = {key: overall[key] for key in ("turns", "invalid_actions", *UNFINISHED)}
    if subject.rival and benchmark in subject.rival.scores:
        row["rival"] = _rival(subject.rival, benchmark)
    if subject.drifts:
        row["drift"] = summarise_drift(subject.drifts)
    if start is None:
        return row
    faults = [
        step["grading_faults"]
        for run in subject.histories.values()
        for step in run
        if "grading_faults" in step
    ]
    both = start.attempts(benchmark), subject.attempts(benchmark)
    if found := gain_at_equal_length(runs, [run[benchmark] for run in start.responses]):
        row["gain_at_equal_length"] = asdict(found)
    if steps := steps_taken(subject.histories.values()):
        row["environment_steps"] = steps
    if subject.shared_teachers:
        row["shared_teachers"] = list(subject.shared_teachers)
    if trend := reward_trend(subject.histories.values()):
        row |= {"training_reward": trend, **subject.judges.get(benchmark, {})}
    return row | {
        "method": subject.method,
        "start": start.name,
        "extra_context": subject.extra_context,
        "corrected_for": comparisons.count,
        "training_faults": fmean(faults or [0]),
        "gain_where_truncated": gain_where(lambda a: a.truncated, *both, scores.measure),
        "gain_where_format_missed": gain_where(misses_format, *both, scores.measure),
        "symptoms": symptoms([*subject.histories.values()]),
        "cost": {**own_cost(subject.histories.values()), **subject.further_cost},
        "cost_leaves_out": [*subject.cost_leaves_out],
        **curves_against_cost(subject.histories.values()),
    }


def _rival(rival: EvaluatedModel, benchmark: str) -> dict[str, Any]:
    overall = figures(rival.attempts(benchmark))
    return {
        **rival.prompts[benchmark],
        **asdict(rival.scores[benchmark].estimate()),
        **{key: overall[key] for key in ("accuracy", "truncated", "length", "grading_faults")},
    }


def _estimates(scores: Scores, baselines: Sequence[Scores], standard: Standard) -> dict[str, float]:
    """`baselines` are none, the start's, or the start's and its rival's."""
    found = asdict(scores.estimate())
    for count, key in enumerate(("gain", "over_rival")[: len(baselines)], 1):
        gain = scores.gain_over_best(*baselines[:count], standard=standard)
        found |= {key: gain.value, f"{key}_low": gain.low, f"{key}_high": gain.high}
    return found


def _aside(
    measure: Measure, subject: EvaluatedModel, baselines: Sequence[EvaluatedModel], benchmark: str
) -> dict[str, float]:
    """Of a measure that the verdict does not rest on, so each interval is a plain 95% one."""
    # A named reward may apply to only some of the problems.
    sides = [subject, *baselines]
    whole = [a for side in sides for a in graded(side.attempts(benchmark)) if not a.truncated]
    applies = {a.problem_id for a in whole if measure.of(a) is not None}
    skipped = {a.problem_id for a in whole} - applies if applies else set()

    def scores(side: EvaluatedModel) -> Scores:
        runs = (
            [a for a in run[benchmark] if a.problem_id not in skipped] for run in side.responses
        )
        return Scores.of(*runs, measure=measure)

    ours = scores(subject)
    standard = Standard(seed_noise=pooled_seed_noise([ours.least]))
    return _estimates(ours, [*map(scores, baselines)], standard)
