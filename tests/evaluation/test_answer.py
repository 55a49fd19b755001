"""The top of the report: the best arm, how sure that is, its cost, and what to try next."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from reflectory.evaluation.report.answer import answer
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.tasks.problems import Attempt

PROBLEMS = 200


def attempts(right, cut_off=0, faults=0):
    return [
        Attempt(str(n), f"Q{n}", str(n), "R", n < right, n >= PROBLEMS - cut_off, 5)
        if n >= faults
        else Attempt(str(n), f"Q{n}", str(n), "R", False, False, 5, grading_fault="error")
        for n in range(PROBLEMS)
    ]


def start(right=60, prompted=50, name="base", **more):
    exams = [{"exam": attempts(right, **more)}]
    prompt = {"name": "brief", "examples": 0, "instruction": "x", "validation": {}, "messages": []}
    rival = EvaluatedModel("rival", "rival", [{"exam": attempts(prompted or 0)}])
    rival = replace(rival, prompts={"exam": prompt})
    return EvaluatedModel(name, "start", exams, rival=rival if prompted else None)


def arm(name, right, method="grpo", seeds=3, flops=1e12, charged=None, start="base", **more):
    histories = {f"{name}-{n}": [{"seconds": 30.0, "flops": flops}] for n in range(seeds)}
    runs = [{"exam": attempts(right + n, **more)} for n in range(seeds)]
    whole = charged or flops
    further = {"teachers_seconds": 0, "flops_charged": whole, "flops_shared": whole}
    return EvaluatedModel(name, "student", runs, method, start, histories, further)


def answered(*subjects):
    return answer(result_rows(subjects), pair_rows(subjects))


def test_a_world_models_faults_are_not_put_down_to_the_grader():
    def advice(**steps):
        history = [{"seconds": 30.0, "flops": 1e12, "grading_faults": 0.02, **steps}]
        return answered(start(), replace(arm("a", 150, seeds=1), histories={"a-0": history}))

    assert "Mend" in advice()["Try next"]
    assert "Mend" not in advice(**{"steps/simulated": 9})["Try next"]


def test_it_names_the_best_arm_whatever_the_order_and_never_a_teacher():
    teacher = replace(arm("expert", 190, seeds=1), role="teacher")
    arms = [arm("plain", 100), arm("clever", 160, "opd", charged=3e12), arm("poor", 30)]
    for ordered in (arms, arms[::-1]):
        found = answered(start(), teacher, *ordered)
        assert found["Best arm"].startswith("clever (opd) leads the 3 arms with 80.5% on exam.")
        assert "a clear gain over its start, base: +50.5" in found["Best arm"]
        assert found["Best arm"].endswith("The teacher expert scores higher, with 95.0%.")
        assert "every other arm, and of the nearest, plain, by +30.0" in found["How sure"]
        assert "clearly better than its start with the best prompt" in found["How sure"]
        assert found["Cost"] == (
            "One run of clever took 30 seconds and 1.0e12 FLOP to train. "
            "With its teachers and data, it cost 3.0e12 FLOP."
        )


def test_a_tie_is_called_one_and_goes_to_the_cheaper_arm():
    found = answered(start(), arm("dear", 150, flops=9e12), arm("cheap", 150))
    assert found["Best arm"].startswith("cheap (grpo) ties with dear at 75.5%")
    assert found["How sure"].startswith("cheap cannot be told from dear.")


def test_the_highest_of_arms_that_all_failed_is_not_praised():
    found = answered(start(120), arm("a", 40), arm("b", 20))["Best arm"]
    assert found.startswith("No arm clearly improved") and "clearly worse than its start" in found


def test_a_larger_start_does_not_hide_the_arm_that_gained():
    starts = start(), start(170, name="big")
    found = answered(*starts, arm("small", 140), arm("large", 169, start="big"))["Best arm"]
    assert found.startswith("large (grpo) leads") and "small gained most, over base: +40.5" in found


def test_it_speaks_of_the_benchmark_where_an_arm_gained_and_names_a_loss_elsewhere():
    def also(model, right):
        runs = [{"general": attempts(right)} | run for run in model.responses]
        return replace(model, responses=runs, rival=None)

    found = answered(also(start(), 150), also(arm("a", 160), 60), also(arm("b", 100), 150))
    assert "80.5% on exam" in found["Best arm"]
    assert "a loses on general. Other benchmarks have another leader" in found["Best arm"]
    assert "b on general (a gain of +0.0 [" in found["Best arm"]


def test_one_seed_ranks_no_methods_and_doubts_are_named():
    found = answered(start(cut_off=80), arm("a", 190, seeds=1), arm("b", 90, seeds=1))["How sure"]
    assert "one seed, so it ranks no methods" in found
    assert "Read the findings on cut-off replies and style" in found


@pytest.mark.parametrize(
    ("subjects", "advice"),
    [
        ((start(cut_off=50), arm("a", 150), arm("b", 90, faults=4)), "Mend the grader"),
        ((start(cut_off=50), arm("a", 150)), "Raise evaluation.max_new_tokens"),
        ((start(), arm("a", 150), arm("b", 90, cut_off=90)), "Raise evaluation.max_new_tokens"),
        ((start(200), arm("a", 198)), "Test on harder problems"),
        ((start(), arm("a", 58, cut_off=90)), "lower its learning rate"),
        ((start(), arm("a", 10)), "lower its learning rate"),
        ((start(prompted=150), arm("a", 150)), "Try base with its rival prompt. It gets 75.0%"),
        ((start(), arm("a", 61)), "Train a for longer"),
        ((start(), arm("a", 58)), "See whether the training curves of a moved"),
        ((start(prompted=None), arm("a", 150)), "Test rival prompts"),
        ((start(), arm("a", 150, "opd")), "Add a baseline from base"),
        ((start(), arm("a", 150, "opd", flops=4e12), arm("b", 90)), "b a flop_budget of 4.0e12"),
        ((start(), arm("a", 150, seeds=1)), "Run 3 `seeds`"),
        ((start(), arm("a", 151, flops=5e12), arm("b", 150)), "Prefer b"),
        ((start(), arm("a", 153), arm("b", 150)), "To tell a from b"),
        ((start(), arm("a", 180), arm("b", 100)), "Try a on problems of your own"),
    ],
)
def test_the_next_step_mends_what_is_weakest(subjects, advice):
    assert advice in answered(*subjects)["Try next"]


@pytest.mark.parametrize("count", [2, 40])
def test_it_stays_short(count):
    draw = random.Random(count)
    arms = [arm(f"arm_{n}", draw.choice([150, 151, 90]), seeds=1) for n in range(count)]
    assert len(" ".join(answered(start(), *arms).values()).split()) < 130


def test_there_is_none_without_a_student():
    assert answered(start()) == {}


def test_a_report_of_the_first_release_has_one():
    path = Path(__file__).parents[1] / "released/format_1/reports/summary.json"
    summary = json.loads(path.read_text())
    found = answer(summary["results"], summary["comparisons"])
    assert found["Best arm"].startswith("No arm clearly improved on its start. every_input (")
    assert "seconds to train" in found["Cost"]
