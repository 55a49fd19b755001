import json
import time
from dataclasses import replace

import pytest
import tiny

from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.evaluation.benchmarks import Evaluation, read_responses
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.summary import result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.tasks.problems import Attempt, Problem


def responses(right, cut_off=0):
    return {
        "exam": [
            Attempt(str(n), "Q", "1", "R", n < right, n >= 100 - cut_off, 5) for n in range(100)
        ]
    }


def student(name, *right):
    histories = {
        f"{name}-{seed}": [{"reward": 0.5, "seconds": 2.0}] * 3 for seed in range(len(right))
    }
    runs = [{"exam": responses(count)["exam"][::-1]} for count in right]
    return EvaluatedModel(name, "student", runs, "grpo", "base", histories)


def test_the_report_says_who_improved_and_what_to_doubt(tmp_path):
    subjects = [
        EvaluatedModel("base", "start", [responses(50, 20)]),
        student("up", 70, 72),
        student("same", 51),
        student("down", 30),
    ]
    rows = write_report(tmp_path, subjects, {}, {"<script>": {"kept": 1}})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format"], summary["results"]) == (1, rows)
    base, up, *_ = rows
    assert (base["accuracy"], base["truncated"], "gain" in base) == (0.5, 0.2, False)
    assert (up["seeds"], up["start"], up["method"], up["cost"]["seconds"]) == (2, "base", "grpo", 6)
    assert (up["accuracy"], up["gain"]) == pytest.approx((0.71, 0.21))
    assert 0.09 < up["gain_low"] < 0.11
    for sentence, words in zip(
        verdicts(rows, summary["comparisons"]),
        [
            *("improved on", "no clear change", "did worse", "up scores above same", "20% of base"),
            *("No rival prompt", "one seed", "Two seeds", "all 6 gains and differences"),
        ],
        strict=True,
    ):
        assert words in sentence
    page = (tmp_path / "index.html").read_text()
    assert "up (grpo) improved on base on exam: +21.0" in page
    assert "<script>" not in page and "http" not in page.replace("http-equiv", "")


@pytest.mark.parametrize(
    ("response", "truncated", "warning"),
    [
        ("So far", True, "was cut off"),
        ("17 pens, 2 boxes", False, "not as its final"),
        ("170", False, None),
    ],
)
def test_a_gain_that_is_mostly_style_gets_a_warning(response, truncated, warning):
    def exam(right):
        return [
            {
                "exam": [
                    Attempt(str(n), "Q", "17", response, n < right, truncated and n >= right, 5)
                    for n in range(100)
                ]
            }
        ]

    trained = EvaluatedModel("arm", "student", exam(90), "grpo", "base", {"arm-0": []})
    sentences = verdicts(result_rows([EvaluatedModel("base", "start", exam(50)), trained]))
    warnings = [
        sentence for sentence in sentences if sentence.startswith("40.0 of arm's 40.0 points")
    ]
    assert [warning in sentence for sentence in warnings] == [True] * bool(warning)


def test_many_arms_are_summed_up_by_their_finding():
    arms = [student(f"a{n}", right) for n, right in enumerate([70, 80, 30, *[50] * 6])]
    assert verdicts(result_rows([EvaluatedModel("base", "start", [responses(50)]), *arms]))[
        :3:2
    ] == [
        "Better than their start on exam: a1 (+30.0), a0 (+20.0).",
        "Worse than their start on exam: a2 (-20.0).",
    ]


def test_a_loss_on_another_benchmark_is_set_against_the_gain():
    def exams(right, right_elsewhere):
        return [responses(right) | {"other": responses(right_elsewhere)["exam"]}]

    base = EvaluatedModel("base", "start", exams(50, 50))
    arms = [
        EvaluatedModel(name, "student", exams(80, elsewhere), "grpo", "base", {f"{name}-0": []})
        for name, elsewhere in {"narrow": 30, "sound": 49}.items()
    ]
    assert [s for s in verdicts(result_rows([base, *arms])) if "pays" in s] == [
        "narrow pays for its gain on exam with 20.0 points of accuracy on other."
    ]


@pytest.mark.slow
def test_in_a_browser_fifty_arms_open_quickly_and_replies_stay_text(tmp_path, page):
    markup = '<img src=x onerror="document.title=1"></td></table><b>'
    base = [replace(attempt, response=markup, question=markup) for attempt in responses(50)["exam"]]
    arms = [student(f"arm_{n}", 35 + n, 36 + n, 38 + n) for n in range(50)]
    rollout = {"step": 1, "question": markup, "contexts": {"policy": markup}, "reward": 0.0}
    rollout |= {"length": 300, "observations": {"3": markup}, "pieces": [markup, " b", " c"] * 100}
    rollout |= {"signals": {"policy": [2.0, 0.0, -2.0] * 100}}
    arms = [replace(arm, specimens=[rollout] * 8) for arm in arms]
    write_report(tmp_path, [EvaluatedModel("base", "start", [{"exam": base}]), *arms], {}, {})
    started = time.monotonic()
    page.goto((tmp_path / "index.html").as_uri())
    assert time.monotonic() - started < 10
    page.get_by_text("arm_49 on exam: fixed 35, broke 0").click()
    assert page.locator(".changes[open] td").first.inner_text() == f"base, wrong\n{markup}"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.locator(".specimens summary").first.click()
    tokens = page.locator(".specimens[open] span")
    assert tokens.first.inner_text() == markup
    colours = [tokens.nth(n).evaluate("e => getComputedStyle(e).backgroundColor") for n in range(3)]
    assert colours == ["rgba(59, 130, 246, 0.7)", "rgba(0, 0, 0, 0)", "rgba(249, 115, 22, 0.7)"]
    assert page.locator(".specimens[open] td").nth(1).inner_text().endswith(f"(policy)\n{markup}")


def test_evaluation_keeps_every_response(tmp_path):
    evaluation = Evaluation(samples=6, temperature=1, max_new_tokens=2)
    problems = [Problem(f"b {n}", "a") for n in range(200)]
    metrics = evaluation.run(
        LocalGenerator(tiny.constant_model([0.5, 0.0001, 0.5])), {"exam": problems}, tmp_path
    )
    assert len(read_responses(tmp_path)["exam"]) == 1200
    expected = {
        "accuracy": 0.25,
        "score": 0.25,
        "grading_faults": 0,
        "truncated": 0.25,
        "length": 1.5,
        **{f"pass_at_{k}": 1 - 0.75**k for k in (1, 2, 4, 6)},
    }
    assert metrics == pytest.approx({f"test/exam/{k}": v for k, v in expected.items()}, abs=0.05)
