import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from reflectory.evaluation.reflections import summarise_reflections, with_reflections
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.tasks.graders.dispatch import as_graded, grade
from reflectory.tasks.grading.candidates import candidates, reasoning_of
from reflectory.tasks.problems import Problem

PROBLEM = Problem("How many?", "7")
CHAT = tiny.model().chat


def analysed(*responses):
    problems = [PROBLEM] * len(responses)
    attempts = [
        as_graded(PROBLEM, text, False, CHAT.count_tokens(text), given)
        for text, given in zip(responses, grade(problems, responses), strict=True)
    ]
    return with_reflections(attempts, problems, CHAT)


@pytest.mark.parametrize(
    ("response", "answers"),
    [
        ("3 + 4 = 7, so she has 7.", []),
        ("The answer is 3.5. Wait, no.\nSo \\boxed{7}.", ["3.5", "7"]),
        ("<think>The answer is 6. Is it? The answer is correct.</think> \\boxed{6}", ["6"]),
        ("Add them.\n#### 7", ["7"]),
        ("The answer should be an integer. One option is to multiply. The answer is 42.", ["42"]),
        ("I see what the answer is step by step. The answer is New York.", ["New York"]),
        ("The answer is \\[\n\\boxed{42}\n\\]", ["42"]),
        ("", []),
    ],
)
def test_candidates_are_the_answers_marked_while_reasoning(response, answers):
    assert [found.answer for found in candidates(reasoning_of(response))] == answers


def test_each_candidate_is_graded_and_what_follows_the_first_is_counted():
    rest = "Wait. The answer is 5. Wait. The answer is 6. Wait. The answer is 7."
    long, short, none = analysed(f"The answer is 5. {rest}", "The answer is 7.", "She has 7.")
    assert long.candidates == ("wrong", "same", "wrong", "right")
    assert long.reflection_tokens == CHAT.count_tokens(rest)
    assert (short.candidates, short.reflection_tokens, none.candidates) == (("right",), 0, ())
    found = summarise_reflections([long, short, none])
    assert (found["has_candidate"], found["goes_on"], found["repaired"]) == (2 / 3, 1 / 3, 1 / 3)
    assert found["changes"]["wrong_to_same"] == 1 / 3


def test_closing_a_formula_is_no_reflection():
    assert analysed("So:\n\\[\n\\boxed{7}\n\\]")[0].reflection_tokens == 0


@given(st.lists(st.lists(st.integers(6, 8), min_size=1, max_size=4), min_size=1, max_size=5))
def test_what_reflection_wins_is_its_repairs_less_its_breaks(replies):
    attempts = analysed(*(" Wait. ".join(f"The answer is {n}." for n in said) for said in replies))
    found, changes = summarise_reflections(attempts), sum(len(said) - 1 for said in replies)
    won = sum(a.correct for a in attempts) / len(attempts) - found["first_accuracy"]
    assert won == pytest.approx(found["repaired"] - found["broke"])
    net = found["changes"]["wrong_to_right"] - found["changes"]["right_to_wrong"]
    assert won == pytest.approx(net * changes / len(attempts))


def test_the_report_shows_reflection_before_and_after_training(tmp_path):
    before, after = analysed("The answer is 7. Wait. The answer is 5.", "The answer is 7.")
    subjects = [
        EvaluatedModel("base", "start", [{"exam": [before]}]),
        EvaluatedModel("arm", "student", [{"exam": [after]}], "grpo", "base", {"arm-0": []}),
    ]
    rows = write_report(tmp_path, subjects, {}, {})
    assert [row["reflection"]["broke"] for row in rows] == [1, 0]
    page = (tmp_path / "index.html").read_text()
    assert "After the first answer" in page and "Accuracy against tokens spent" in page
