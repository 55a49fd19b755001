from dataclasses import replace

import pytest

from reflectory.evaluation.benchmarks import figures, pass_at_each_k
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.tasks.problems import Attempt


def exam(marks):
    """A letter for each problem: right, wrong, fault or cut off."""
    return [
        Attempt(f"{n:03}", "Q", "1", "1", mark == "r", mark == "c", 5, float(mark == "r"), fault)
        for n, mark in enumerate(marks)
        for fault in ["error" if mark == "f" else None]
    ]


def subjects(start, *arms, history=()):
    trained = [
        EvaluatedModel(
            f"arm{n}", "student", [{"exam": exam(marks)}], "grpo", "base", {"run": history}
        )
        for n, marks in enumerate(arms)
    ]
    return [EvaluatedModel("base", "start", [{"exam": exam(start)}]), *trained]


HALF = "r" * 50 + "w" * 50


@pytest.mark.parametrize("faulty", ["f" * 30 + HALF[30:], HALF[:70] + "f" * 30, "f" * 100])
def test_faults_on_either_side_make_no_difference_between_equal_models(faulty):
    for start, arms in ((HALF, (faulty, HALF)), (faulty, (HALF, faulty))):
        rows, [pair] = result_rows(found := subjects(start, *arms)), pair_rows(found)
        assert pair["low"] < 0 < pair["high"]
        for row in rows[1:]:
            assert row["gain_low"] < 0 < row["gain_high"]
            assert row["gain_low"] <= row["gain"] <= row["gain_high"]
        assert all(row["low"] < 0.5 < row["high"] for row in rows)
        assert "could not be graded" in verdicts(rows, [pair])[0]


def test_a_few_faults_are_left_out_of_accuracy_and_hide_no_clear_gain():
    base, arm = result_rows(subjects(HALF, "r" * 76 + "w" * 19 + "f" * 5))
    assert (arm["accuracy"], arm["score"], arm["pass_at"]["1"]) == pytest.approx((0.8,) * 3)
    assert arm["gain"] == arm["accuracy"] - base["accuracy"] and arm["gain_low"] > 0.15


def test_the_stages_metrics_leave_faults_out_too():
    attempts = [replace(attempt, problem_id="one") for attempt in exam("rwff")]
    assert (figures(attempts)["accuracy"], figures(attempts)["grading_faults"]) == (0.5, 0.5)
    assert pass_at_each_k(attempts) == {1: 0.5, 2: 1, 4: 1}


def test_faults_in_training_open_the_verdict(tmp_path):
    history = [{"grading_faults": 0.5}, {"grading_faults": 0.3}, {"loss": 1}]
    rows = write_report(tmp_path, subjects(HALF, HALF, history=history), {}, {})
    assert "training replies could not be graded: 40.0% of arm0's" in verdicts(rows)[0]
    assert "training replies could not be graded" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(
    ("start", "arm", "needs_room"),
    [
        (HALF, "c" * 100, False),
        ("w" * 100, "c" * 100, False),
        (HALF[:84] + "c" * 16, "r" * 5 + "c" * 95, False),
        (HALF[:84] + "c" * 16, HALF[:84] + "c" * 16, True),
        (HALF, "r" * 70 + "c" * 30, True),
    ],
)
def test_more_tokens_are_not_advised_for_a_model_that_training_broke(start, arm, needs_room):
    [said] = [s for s in verdicts(result_rows(subjects(start, arm))) if "arm0's replies" in s]
    assert ("max_new_tokens" in said, "training caused" in said) == (needs_room, not needs_room)


def test_the_page_calls_a_tie_a_tie_and_says_why_nothing_was_fixed(tmp_path):
    write_report(tmp_path, subjects("f" + HALF[1:], HALF, HALF), {}, {})
    page = (tmp_path / "index.html").read_text()
    assert "<td>tied" in page and "Ahead" not in page
    assert "fixed 0, broke 0" in page and "arm0 solves the same problems as base" in page


def test_an_uncorrected_report_is_not_said_to_be_corrected():
    rows = result_rows(subjects(HALF, HALF, HALF))
    assert "at most 5%" in verdicts(rows)[-1]
    stored = [{key: row[key] for key in row.keys() - {"corrected_for"}} for row in rows]
    assert "did not correct" in verdicts(stored)[-1]
