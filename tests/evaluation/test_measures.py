"""The verdict on a mean score or a win rate."""

import json
from dataclasses import astuple, replace
from functools import partial
from statistics import fmean

import numpy as np
import pytest
from scored import exam, subjects

from reflectory.evaluation.benchmarks import figures
from reflectory.evaluation.report.claims import Claim, claims_table
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.rows import metrics_in
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import table, verdicts
from reflectory.evaluation.scores import Scores
from reflectory.evaluation.statistics import Standard, Table, mean_score, pooled_seed_noise
from reflectory.tables import read_table, write_table
from reflectory.tasks.measures import SCORE, needs_score
from reflectory.tasks.problems import Attempt

START = np.random.default_rng(0).normal(-5, 2, 100)
BETTER = START + np.random.default_rng(1).normal(1, 1, 100)
SAME = START + np.random.default_rng(2).normal(0, 1, 100)

# Each draws values with a mean of 0.
SHAPES = {
    "normal": lambda random, size: 40 * random.normal(size=size),
    "long tail": lambda random, size: random.lognormal(size=size) - np.exp(0.5),
    "rare penalty": lambda random, size: 1 - 10.0 * (random.random(size) < 0.1),
    "five grades": lambda random, size: random.binomial(4, 0.8, size) - 3.2,
}


def simulated(values, groups):
    """As `Scores.of` gives them, without the replies that make it slow."""
    found = Table(values, groups)
    return Scores(found.mean, lambda _: found, SCORE, values.min(), values.max())


def coverage(shape, problems, seeds=1, copies=1, reports=300):
    """How often the intervals on a mean of 0, and on a gain of 1, hold the truth."""
    random, groups, held = np.random.default_rng(0), np.repeat(range(problems), copies), []
    draw = partial(SHAPES[shape], random)
    for _ in range(reports):
        start = draw(problems)
        kept = random.random((seeds, problems)) < 0.5
        arm = 1 + np.where(kept, start, draw((seeds, problems)))
        arm += 0.2 * start.std() * random.normal(size=(seeds, 1)) * (seeds > 1)
        before, after = (simulated(np.repeat(x, copies, -1), groups) for x in (start, arm))
        gain = after.gain_over(before, Standard(seed_noise=pooled_seed_noise([after.least])))
        own = before.estimate()
        held.append((own.low <= 0 <= own.high, gain.low <= 1 <= gain.high))
    return np.mean(held, axis=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("world", [(30,), (300,), (100, 3), (30, 1, 5)], ids=str)
def test_intervals_on_scores_cover_the_truth(shape, world):
    of_means, of_gains = coverage(shape, *world)
    assert of_means >= 0.9 and of_gains >= 0.93


def test_they_are_little_wider_than_students_t_on_a_large_benchmark():
    values = np.random.default_rng(0).normal(size=1000)
    found = mean_score(values, np.ptp(values))
    assert 1 < (found.high - found.value) / (1.96 * values.std() / 1000**0.5) < 1.05


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1e-4, 0), (1, -300), (7, 1e6)])
def test_the_report_is_the_same_in_any_unit(scale, shift):
    def report(scale, shift):
        def runs(*seeds):
            scored = [exam(scale * values + shift) for values in seeds]
            return [[replace(run[0], score=0, grading_fault="error"), *run[1:]] for run in scored]

        arms = {"up": runs(BETTER, BETTER + 0.2, BETTER - 0.1), "same": runs(SAME)}
        found = subjects(runs(START)[0], **arms, twin=runs(SAME[::-1]))
        rows, pairs = [row["headline"] for row in result_rows(found)], pair_rows(found)
        levels = [(row[key] - shift) / scale for row in rows for key in ("value", "low", "high")]
        gains = [row[key] / scale for row in rows[1:] for key in ("gain_low", "gain_high")]
        differences = [pair[key] / scale for pair in pairs for key in ("low", "high")]
        return [*levels, *gains, *differences, *(p.get("problems_needed") or 0 for p in pairs)]

    assert report(scale, shift) == pytest.approx(report(1, 0), abs=1e-6)


def test_scores_of_0_and_1_get_the_gain_that_accuracy_gets():
    runs = [exam(np.arange(100) < right) for right in (50, 62)]
    [_, row] = result_rows(subjects(runs[0], arm=runs[1:]))
    for key in ("gain", "gain_low", "gain_high"):
        assert row["headline"][key] == pytest.approx(row[key])


def test_full_marks_on_every_problem_leave_some_doubt():
    assert 0.9 < Scores.of(exam(np.ones(100))).estimate().low < 0.97


def test_faults_on_the_worst_or_the_best_replies_create_no_difference():
    for lost in (np.quantile(START, 0.3) > START, np.quantile(START, 0.7) < START):
        faulty = [
            replace(attempt, score=0.0, grading_fault="error") if is_lost else attempt
            for attempt, is_lost in zip(exam(START), lost, strict=True)
        ]
        found = Scores.of(faulty).gain_over(Scores.of(exam(START)))
        assert found.low < 0 < found.high
        assert found.value == pytest.approx(START[~lost].mean() - START.mean())


def test_equal_scores_are_a_tie_whatever_the_rounding():
    found = subjects(exam([0.1] * 7), a=[exam([0.1] * 7)] * 3, b=[exam([0.1] * 7)])
    assert astuple(found[1].scores["exam"].gain_over(found[0].scores["exam"])) == (0, 0, 0)
    said = verdicts(result_rows(found), pair_rows(found))
    assert "no clear change" in said[0] and "got the same score" in said[2]


def test_a_score_decides_the_verdict_and_accuracy_keeps_its_keys(tmp_path):
    found = subjects(exam(START), up=[exam(BETTER)], same=[exam(SAME)])
    _, up, _ = rows = write_report(tmp_path, found, {}, {})
    assert (up["measure"], up["accuracy"], up["gain"]) == ("score", 0, 0)
    assert up["headline"]["gain"] == pytest.approx((BETTER - START).mean())
    said = verdicts(rows, pair_rows(found))
    assert said[0].startswith("up (grpo) improved on base on exam: +0.93 [+0.")
    assert said[0].endswith("] in mean score, to -3.91.")
    assert "same (grpo) shows no clear change" in said[1] and "up scores above same" in said[2]
    assert table(rows)[1]["Mean score"].startswith("-3.91 [-4.")
    assert metrics_in(up)["score_gain_low"] == up["headline"]["gain_low"] > 0
    shown = json.loads((tmp_path / "metrics.json").read_text())["up"]["exam"]
    assert shown["score_gain"] == up["headline"]["gain"]

    page, best = (tmp_path / "index.html").read_text(), (BETTER - START).argmax()
    assert f"up on exam: improved {sum(BETTER > START)}, worsened {sum(BETTER < START)}" in page
    assert f"up, score {BETTER[best]:.4g}" in page and "pass@" not in page
    claim = Claim(says="", benchmark="exam", beats=["base"], control="same", control_has="none")
    assert "+0.93 [+0." in claims_table({"up": claim}, found, rows)


@pytest.mark.parametrize(
    ("scores", "is_needed"),
    [
        ([0.2, 0.7], True),
        ([3, 9], True),
        ([0.3] * 99 + [0.8] * 98 + [1], True),
        (range(11), True),
        ([0, 0.1] * 50 + [1.1], False),
        ([0, 1], False),
        ([0.5, 0.5], False),
    ],
)
def test_the_score_is_needed_only_where_accuracy_hides_most_of_it(scores, is_needed):
    attempts = exam(scores, measure="accuracy")
    cut_off = replace(attempts[0], truncated=True, correct=False, score=0.0)
    assert needs_score(attempts) is needs_score([*attempts, cut_off]) is is_needed
    own_verdict = replace(attempts[0], correct=not attempts[0].correct)
    assert not needs_score([*attempts, own_verdict])


def test_a_win_rate_counts_ties_as_halves_and_stands_beside_other_measures():
    start, arm = (exam(own, "win_rate") for own in ([0.5] * 100, [1] * 60 + [0.5, 0] * 20))
    rows = result_rows(subjects(start, arm=[arm]))
    assert figures(arm)["win_rate"] == rows[1]["headline"]["value"] == 0.7
    assert verdicts(rows)[0].endswith("+20.0 [+11.8, +28.2] points of win rate, to 70.0%.")
    cells = table(rows + result_rows(subjects(exam(START))))
    assert [row["Measure"] for row in cells] == ["win rate", "win rate", "mean score"]


def test_each_named_reward_is_stored_reported_and_drawn(tmp_path):
    def run(facts):
        # `style` applies to every other problem, and a reply that was cut off has no parts.
        parts = [{"facts": f} | ({"style": 2.0} if n % 2 else {}) for n, f in enumerate(facts)]
        *whole, last = exam(facts, parts=parts)
        return [*whole, replace(last, truncated=True, score=0.0, parts={})]

    write_table(tmp_path / "run.parquet", Attempt, run(BETTER))
    assert read_table(tmp_path / "run.parquet", Attempt) == run(BETTER)
    history = [{"reward": 0.0, "reward/facts": n, "reward/$": 1.0} for n in range(3)]
    _, row = write_report(tmp_path, subjects(run(START), history, arm=[run(BETTER)]), {}, {})
    facts, style = row["parts"]["facts"], row["parts"]["style"]
    assert facts["gain"] == pytest.approx(fmean([*(BETTER - START)[:-1], 0]))
    assert facts["value"] == pytest.approx(figures(run(BETTER))["reward/facts"])
    assert facts["gain_low"] > 0 > style["gain_low"] > -0.1
    assert style["value"] == pytest.approx(2 * 49 / 50)
    assert "<td>facts<td>base" in (tmp_path / "index.html").read_text()
    points = json.loads((tmp_path / "plots/training.json").read_text())
    assert [p["value"] for p in points if p["metric"] == "reward/facts"] == [0, 1, 2]
