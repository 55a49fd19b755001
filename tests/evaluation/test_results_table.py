from dataclasses import replace

import pytest

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.claims import Claim
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.results_table import HEADS, results_table
from reflectory.evaluation.report.summary import result_rows
from reflectory.tasks.problems import Attempt

CLAIM = Claim(says="", benchmark="exam", beats=("plain",), control="blind", control_has="a | b")


def model(name, *right, flops=1e13, charged=None, start="base", **more):
    """Each of its seeds gets so many of 100 problems right."""
    runs = [
        {"exam": [Attempt(f"{n:03}", "Q", "1", "R", n < count, False, 5) for n in range(100)]}
        for count in right
    ]
    if not start:
        return EvaluatedModel(name, "start", runs, **more)
    histories = {f"{name}-{seed}": [{"flops": flops}] for seed in range(len(right))}
    cost = dict.fromkeys(["flops_charged", "flops_shared"], charged or flops)
    return EvaluatedModel(name, "student", runs, "opd", start, histories, cost, **more)


def table(arm, prompted=60, recipe="mine", earlier="", claim=CLAIM):
    rival = prompted and model("prompted", prompted, start=None, prompts={"exam": {}})
    base = model("base", 50, start=None, rival=rival)
    subjects = [base, arm, model("plain", 79), model("blind", 20)]
    return results_table({arm.name: claim}, subjects, result_rows(subjects), recipe, earlier)


def cells(arm, **settings):
    row = table(arm, **settings).splitlines()[2]
    return dict(zip(HEADS, row[2:-2].split(" | "), strict=True))


def test_every_difference_is_the_arms_result_minus_the_others():
    found = cells(model("arm", 80))
    assert found["Arm"].startswith("`arm`: 80.0% [") and found["Arm"].endswith("with 1 seed")
    assert found["Over its start"] == "**+30.0 [+20.7, +39.3]** over `base` at 50.0%"
    for head, (lead, rest) in {
        "Over the best prompt": ("**+20.0 [", "** over it at 60.0%"),
        "Over its baseline": ("+1.0 [-", "] over `plain` at 79.0%"),
        "Over its control": ("**+60.0 [", r"** over `blind` at 20.0%, which has a \| b"),
    }.items():
        assert found[head].startswith(lead) and found[head].endswith(rest)


def test_a_prompt_that_does_harm_is_no_easier_to_beat_than_none():
    found = cells(model("arm", 80), prompted=10)
    assert found["Over the best prompt"] == "**+30.0 [+20.7, +39.3]** over it at 50.0%"
    assert cells(model("arm", 80), prompted=None)["Over the best prompt"] == "not tested"


def test_seeds_that_disagree_widen_the_intervals():
    steady = cells(model("arm", 80, 80, 80))
    shaky = cells(model("arm", 60, 80, 100, shared_teachers=["weak"]))
    assert steady["Over its start"].startswith("**+30.0")
    assert shaky["Over its start"].startswith("+30.0 [-")
    assert shaky["Arm"].endswith("with 3 seeds that share a teacher")


@pytest.mark.parametrize(
    ("flops", "charged", "arm", "unequal"),
    [
        (1.1e13, None, "1.1e13", ""),
        (3e13, None, "3.0e13", "3 times as much in own and charged FLOP"),
        (1e13, 2.5e13, "1.0e13 own, 2.5e13 charged", "2.5 times as much in charged FLOP"),
        (2e12, 1e13, "2.0e12 own, 1.0e13 charged", "0.2 times as much in own FLOP"),
    ],
)
def test_costs_that_are_not_about_equal_are_marked(flops, charged, arm, unequal):
    found = cells(model("arm", 80, flops=flops, charged=charged))["FLOP of a run"]
    marked = f" (**not equal**: `arm` takes {unequal})" if unequal else ""
    assert found == f"`arm`: {arm}; `plain`: 1.0e13{marked}"


def test_a_cost_that_is_not_known_in_full_says_so():
    stored = replace(model("arm", 80), histories={"arm-0": [{}]}, further_cost={})
    assert cells(stored)["FLOP of a run"] == "`arm`: unknown; `plain`: 1.0e13"
    hosted = model("arm", 80, cost_leaves_out=["trace@expert"])
    over_start = CLAIM.model_copy(update={"beats": ("base",)})
    found = cells(hosted, claim=over_start)["FLOP of a run"]
    assert found == "`arm`: 1.0e13, without hosted or imported replies"


def test_each_recipe_rewrites_only_its_own_rows_in_their_place():
    text = ""
    for recipe in ("routing", "routing_chat", "chat"):
        text = table(model("old", 70), recipe=recipe, earlier=text)
    before = text.splitlines()
    padded = text.replace(" |\n", "   |\n")
    after = table(model("new", 80), recipe="routing_chat", earlier=padded).replace("   |", " |")
    changed = [
        n for n, pair in enumerate(zip(before, after.splitlines(), strict=True)) if len({*pair}) > 1
    ]
    assert changed == [3] and "`new`: 80.0%" in after
    assert table(model("new", 80), recipe="routing_chat", earlier=after) == after
    with pytest.raises(ReflectoryError, match="other columns"):
        table(model("new", 80), earlier="| Method | Mine |\n|---|---|\n| a | b |")
