"""Own, shared and charged cost, the curves against cost, and what the verdict says of them."""

import base64
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectory.evaluation.report.costs import BASELINES, curves_against_cost
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.methods.base import all_methods
from reflectory.tasks.problems import Attempt
from reflectory.workspace.tracking.costs import arms_cost, charged_cost, of_unknown_size, own_cost
from reflectory.workspace.tracking.records import Record

HOSTED = {"url": "http://localhost:1/v1", "name": "big"}


def record(stage, flops, *reads, settings=None):
    params = {"backend": None, stage.replace("trace@", "traces."): settings or {"model": "m"}}
    made = Record(stage, stage, "", 0, params, {}, {})
    made.inputs, made.outputs = dict.fromkeys(reads, "hash"), {stage: "hash"}
    if made.kind in ("prepare", "teach", "distill"):
        made.history = [{"seconds": 1} | ({"flops": flops / 2} if flops else {})] * 2
    else:
        made.metrics = {"cost/seconds": 1} | ({"cost/flops": flops} if flops else {})
    return made


def test_what_arms_read_is_charged_whole_and_shared_among_arms_but_not_seeds():
    teacher = record("teach@t", 50, "prepare@m")
    teacher.further_histories = [[{"flops": 70}]]
    records = [
        *(record("prepare@m", 9999), teacher),
        *(record("trace@x", 8, "teach@t"), record("mine@y", 4, "trace@x")),
        *(record(f"distill@a-{seed}", 10 + 2 * seed, "teach@t", "mine@y") for seed in (0, 1)),
        *(record("distill@b-0", 20, "teach@t"), record("distill@c-0", 30, "prepare@m")),
        record("distill@removed-0", 1, "teach@t"),
    ]
    a0, a1, b, c = records[4:8]

    def flops(*runs):
        cost = arms_cost(runs, [a0, b, c], records)
        return cost["flops_shared"], cost["flops_charged"]

    assert flops(a0, a1) == (11 + 60 / 2 + 8 + 4, 11 + 60 + 8 + 4)
    assert (flops(b), flops(c)) == ((20 + 60 / 2, 20 + 60), (30, 30))
    assert flops(teacher) == (60, 60)  # its own training is not divided


def test_a_record_without_flop_gives_no_figure_rather_than_zero():
    for old in (record("teach@t", None), record("trace@t", None)):
        new = record("distill@a-0", 10, old.stage)
        assert "flops" not in own_cost(old) and own_cost(new)["flops"] == 10
        assert [*charged_cost(new, [old])] == [*arms_cost([new], [new], [old])]
        assert [*charged_cost(new, [old])] == ["teachers_seconds"]


def test_hosted_models_and_imported_traces_are_named():
    records = [
        record("trace@hosted", 1, settings={"model": HOSTED}),
        record("trace@imported", 1, settings={"file": "replies.jsonl"}),
        record("trace@local", 1),
        record("mine@m", 1, "trace@hosted", "trace@imported", "trace@local"),
    ]
    arm = record("distill@a-0", 1, "mine@m", settings={"phases": [{"method": {"teacher": HOSTED}}]})
    assert of_unknown_size(arm, records) == ["distill@a-0", "trace@hosted", "trace@imported"]


def run(a_step, *levels):
    """`levels` are the validation results of the start, and after each step."""
    steps = [{"flops": a_step, "validation/accuracy": now, "reward": now} for now in levels[1:]]
    return [steps[0] | {"validation/at_start": levels[0]}, *steps[1:]]


def test_a_validation_counts_its_step_and_a_reward_only_the_steps_before():
    found = curves_against_cost([run(10, 0.1, 0.2, 0.4)])
    assert found["validation_curve"]["points"] == [[0, 0.1], [10, 0.2], [20, 0.4]]
    assert found["reward_curve"]["points"] == [[0, 0.2], [10, 0.4]]
    assert curves_against_cost([[{"reward": 1}] * 3]) == curves_against_cost([[]]) == {}


LEVELS = st.lists(st.floats(0, 1), min_size=2, max_size=30)


@given(st.lists(st.tuples(st.integers(1, 99), LEVELS), min_size=1, max_size=4))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_the_mean_curve_runs_from_the_mean_start_to_the_mean_end_at_the_mean_cost(seeds):
    curves = curves_against_cost([run(a_step, *levels) for a_step, levels in seeds])
    points, count = curves["validation_curve"]["points"], len(seeds)
    cost = sum(a_step * (len(levels) - 1) for a_step, levels in seeds) / count
    first, last = (sum(levels[end] for _, levels in seeds) / count for end in (0, -1))
    assert [*points[0], *points[-1]] == pytest.approx([0, first, cost, last])
    assert points == sorted(points)


def exam(right):
    return [{"exam": [Attempt(str(n), "Q", "1", "R", n < right, False, 5) for n in range(100)]}]


def arm(name, method, right, history, teacher=0):
    own = sum(step.get("flops", 0) for step in history)
    further = {"flops_charged": own + teacher, "flops_shared": own + teacher / 2} if own else {}
    further["teachers_seconds"] = 0
    return EvaluatedModel(name, "student", exam(right), method, "base", {name: history}, further)


BASE = EvaluatedModel("base", "start", exam(40))


def said(*arms):
    subjects = [BASE, *arms]
    return [s for s in verdicts(result_rows(subjects), pair_rows(subjects)) if "FLOP" in s]


@pytest.mark.parametrize(
    ("a_step", "teacher", "expected"),
    [
        (1.2e12, 0, None),
        (1e11, 0, None),
        (3e12, 0, "3.0 times as much as plain to train (6.0e12 against 2.0e12 FLOP)"),
        (1e12, 8e12, "charged (1.0e13 against 2.0e12 FLOP). plain might do as well with a flop_b"),
    ],
)
def test_a_lead_that_cost_much_more_is_pointed_out(a_step, teacher, expected):
    ahead = arm("taught", "opd", 80, run(a_step, 0.4, 0.6, 0.8), teacher)
    found = said(ahead, arm("plain", "grpo", 60, run(1e12, 0.4, 0.5, 0.6)))
    assert [expected in sentence for sentence in found] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("method", "levels", "within"),
    [
        ("grpo", (0.4, 0.5, 0.7, 0.8), "2.0e12"),
        ("grpo", (0.4, 0.7, 0.6, 0.7), "3.0e12"),  # the first time, it did not stay
        ("grpo", (0.4, 0.7, 0.7, 0.6), None),
        ("grpo", (0.6, 0.7, 0.8, 0.8), None),  # it is validated on other problems
        ("seed", (0.4, 0.5, 0.7, 0.8), None),
    ],
)
def test_a_baseline_that_gets_there_is_named_with_both_costs(method, levels, within):
    taught = arm("taught", "w2s_opd", 70, run(5e11, 0.4, 0.6, 0.7), teacher=4e12)
    found = [s for s in said(taught, arm("plain", method, 70, run(1e12, *levels))) if "reach" in s]
    expected = (
        f"plain (grpo) reaches taught's last validation accuracy of 70.0% within {within} FLOP. "
        "taught spent 1.0e12, or 5.0e12 with its teachers and data."
    )
    assert found == [expected] * bool(within)


def test_an_arm_that_trails_is_not_offered_more_without_naming_its_teachers_cost():
    taught = arm("taught", "opd", 60, run(5e11, 0.4, 0.5, 0.6), teacher=4e12)
    [found] = said(taught, arm("plain", "grpo", 80, run(2e12, 0.5, 0.6, 0.8)))
    assert found.endswith(
        "flop_budget of 4.0e12 in place of its steps or epochs. With its teachers and data, it has "
        "already cost 5.0e12 FLOP."
    )


def test_imitating_a_teacher_is_no_plain_baseline():
    taught = arm("taught", "w2s_opd", 70, run(5e11, 0.4, 0.6, 0.7), teacher=4e12)
    copying = arm("copying", "sft", 70, run(5e11, 0.4, 0.7, 0.8), teacher=4e12)
    assert not [sentence for sentence in said(taught, copying) if "reaches" in sentence]


def test_the_baselines_are_methods():
    assert {*BASELINES} <= all_methods().keys()


def test_the_page_shows_each_cost_and_never_an_unknown_one_as_zero(tmp_path):
    taught = arm("taught", "opd", 80, run(1e12, 0.4, 0.6, 0.8), teacher=4e12)
    hosted = replace(taught, name="hosted", cost_leaves_out=["trace@big"])
    write_report(tmp_path, [BASE, taught, hosted, arm("old", "grpo", 60, [{"reward": 1}])], {}, {})
    page = (tmp_path / "index.html").read_text()
    assert "<td>taught<td>2.0e12<td>4.0e12<td>6.0e12" in page
    assert "<td>hosted<td>at least 2.0e12" in page and "imported replies of trace@big" in page
    assert "<td>old<td>unknown<td>unknown<td>unknown" in page
    [image] = re.findall(r'alt="Progress against cost, from base" src="[^,]*,([^"]*)"', page)
    drawn = base64.b64decode(image).decode()
    for label in ("Validation accuracy (%)", "Training reward (sampled)", "data charged", "taught"):
        assert label in drawn
    old = json.loads((tmp_path / "summary.json").read_text())["results"][-1]
    assert not any("flops" in key for key in old["cost"])
