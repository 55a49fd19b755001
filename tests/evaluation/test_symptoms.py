import pytest

from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.summary import result_rows
from reflectory.evaluation.report.symptoms import symptoms
from reflectory.evaluation.report.verdict import verdicts
from reflectory.tasks.problems import Attempt

HEALTHY = {"teacher_reward/right": -0.1, "teacher_reward/wrong": -0.3}
MISLED = HEALTHY | {"teacher_reward/right": -0.4}


def test_only_a_teacher_that_at_first_favours_wrong_replies_is_a_mismatch():
    [found] = symptoms([[MISLED] * 2 + [HEALTHY] * 6])
    assert found.startswith("shows teacher mismatch") and "-0.30 against -0.40" in found
    assert symptoms([[HEALTHY] * 2 + [MISLED] * 6]) == []


def test_a_run_without_a_teacher_a_right_reply_or_enough_steps_has_none():
    for run in [{"loss": 1}] * 9, [{"teacher_reward/wrong": 0}] * 9, [MISLED] * 3:
        assert symptoms([run]) == []


def subject(name, rights, start=None):
    exams = {
        f"exam{number}": [
            Attempt(f"{n:03}", "Q", "1", "R", n < right, False, 5) for n in range(100)
        ]
        for number, right in enumerate(rights)
    }
    role = "student" if start else "start"
    return EvaluatedModel(name, role, [exams], "opd", start, {name: [MISLED] * 8} if start else {})


@pytest.mark.parametrize(
    ("rights", "is_raised"),
    [((30, 48), True), ((48, 52), True), ((50, 52), False), ((80, 30), False), ((80, 80), False)],
)
def test_a_sign_is_raised_only_with_a_worse_result_and_no_clear_gain(rights, is_raised):
    rows = result_rows([subject("base", (50, 50)), subject("arm", rights, "base")])
    assert any("teacher mismatch" in sentence for sentence in verdicts(rows)) == is_raised
