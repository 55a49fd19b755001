"""What the report says of rival prompts, of drift, and of arms with one seed."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scored import exam, subjects

from reflectory.evaluation.report.cautions import ONE_SEED
from reflectory.evaluation.report.drifts import LARGE
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.rows import metrics_in
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import table, verdicts

PROMPT = {
    "name": "brief_with_examples",
    "instruction": "Be brief.",
    "examples": 3,
    "validation": {"brief_with_examples": {"value": 0.5, "problems": 32}},
    "chosen_on": {"validation": 0, "training": 32},
    "messages": [{"role": "user", "content": "<script>"}, {"role": "assistant", "content": "4"}],
}


def right(count):
    return exam([n < count for n in range(100)], "accuracy")


def with_rival(start, rival, prompt=PROMPT, **arms):
    base, *trained = subjects(start, **arms)
    prompted = EvaluatedModel("rival", "rival", [{"exam": rival}], prompts={"exam": prompt})
    return [replace(base, rival=prompted), *trained]


def test_each_gain_stands_beside_that_over_the_best_prompt(tmp_path):
    arms = {"above": [right(90)], "level": [right(61)], "below": [right(40)]}
    base, above, level, below = rows = write_report(
        tmp_path, with_rival(right(20), right(60), **arms), {}, {}
    )
    assert (base["rival"]["name"], base["rival"]["value"]) == ("brief_with_examples", 0.6)
    assert base["rival"]["low"] < 0.6 < base["rival"]["high"] and "over_rival" not in base
    assert [row["over_rival"] for row in rows[1:]] == pytest.approx([0.3, 0.01, -0.2])
    assert above["over_rival_low"] > 0 > level["over_rival_low"] and below["over_rival_high"] < 0
    assert above["headline"]["over_rival_low"] == above["over_rival_low"]
    assert above["corrected_for"] == 3 + 3 + 3

    said = verdicts(rows)
    assert all("improved on base" in sentence for sentence in said[:3])
    assert "also beats base with its best prompt: +30.0" in said[0]
    assert "not shown to be any better than a prompt" in said[1]
    assert "A prompt is clearly better" in said[2] and "-20.0" in said[2]
    assert "3 solved examples and a request to be brief. It gets 60.0%, against 20.0%" in said[3]
    assert table(rows)[1]["Over best prompt"].startswith("+30.0 [")

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["above"]["exam"].keys() == {"accuracy", "gain", "over_rival", "truncated"}
    assert metrics["base"]["exam"]["rival"] == 0.6 and "over_rival_high" in metrics_in(above)
    page = (tmp_path / "index.html").read_text()
    assert "<th>Over best prompt" in page and "&lt;script&gt;" in page and "<script>" not in page


def test_a_rival_that_is_worse_than_the_plain_prompt_flatters_nobody():
    rows = result_rows(with_rival(right(50), right(10), same=[right(51)], up=[right(80)]))
    for row in rows[1:]:
        assert [row[f"over_rival{end}"] for end in ("", "_low")] == [row["gain"], row["gain_low"]]
    same, up, prompt, *_ = verdicts(rows)
    assert "the better of the two prompts is +1.0" in same and "prompt: +30.0" in up
    assert prompt.endswith("so it did not help on this test.")


def test_a_clear_gain_is_not_denied_for_a_rival_that_scored_lower():
    rival = exam([n >= 51 for n in range(100)], "accuracy")  # right on other problems
    rows = result_rows(with_rival(right(50), rival, arm=[right(62)]))
    assert rows[1]["gain_low"] > 0 > rows[1]["over_rival_low"]
    said = " ".join(verdicts(rows))
    assert "arm's lead over it could be chance" in said and "it did not help on this test" in said
    assert "any better than a prompt" not in said and "one to beat" not in said


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "It did best on 32 training problems."),
        ({"chosen_on": {"validation": 1, "training": 31}}, "on 1 validation problem and 31 train"),
        ({"validation": {}}, "It was compared with no other prompt."),
    ],
)
def test_the_page_says_what_the_prompt_was_chosen_on_and_shows_all_of_it(changes, words, tmp_path):
    long = " ".join(map(str, range(900)))
    prompt = PROMPT | changes | {"messages": [{"role": "user", "content": long}]}
    write_report(tmp_path, with_rival(right(20), right(60), prompt), {}, {})
    page = (tmp_path / "index.html").read_text()
    assert words in page and long in page and "validation problems" not in page
    assert ("did best" in page) == bool(prompt["validation"])


@given(st.lists(st.tuples(*[st.integers(-3, 3)] * 3), min_size=2, max_size=12))
def test_the_gain_over_the_best_prompt_never_exceeds_either_gain(scores):
    start, rival, arm = map(exam, zip(*scores, strict=True))
    ours, swapped = (
        result_rows(with_rival(*sides, arm=[arm]))[1]["headline"]
        for sides in ((start, rival), (rival, start))
    )
    for end in ("", "_low", "_high"):
        assert ours[f"over_rival{end}"] == min(ours[f"gain{end}"], swapped[f"gain{end}"])


def test_a_score_has_it_under_headline_and_its_accuracy_beside():
    start, rival, arm = (exam([score + n % 2 / 2 for n in range(40)]) for score in (0, 0.25, 0.75))
    base, row = result_rows(with_rival(start, rival, arm=[arm]))
    assert (base["rival"]["value"], base["rival"]["accuracy"]) == (0.5, 0)
    assert (row["headline"]["over_rival"], row["over_rival"]) == (0.5, 0.5)
    assert metrics_in(row)["score_over_rival_low"] == row["headline"]["over_rival_low"] > 0.4


def test_many_arms_are_grouped_by_how_they_stand_to_the_prompt():
    arms = {f"arm{n}": [right(n * 10)] for n in range(1, 10)}
    said = "\n".join(verdicts(result_rows(with_rival(right(0), right(50), **arms))))
    assert "Better than the best prompt on exam: arm9 (+40.0)" in said
    assert "Not shown to be any better than the best prompt on exam: arm5 (+0.0)" in said
    assert "Clearly worse than the best prompt on exam: arm4 (-10.0)" in said


def test_a_gain_with_no_rival_and_a_rival_that_was_hindered_are_pointed_out():
    rows = result_rows(subjects(right(20), arm=[right(80)]))
    assert (
        "over_rival" not in rows[1] and "No rival prompt was tested for base" in verdicts(rows)[1]
    )
    hindered = [replace(a, truncated=n >= 70) for n, a in enumerate(right(30))]
    hindered[0] = replace(hindered[0], grading_fault="error")
    said = "\n".join(verdicts(result_rows(with_rival(right(20), hindered, arm=[right(80)]))))
    assert "With its rival prompt, 30% of base's replies on exam were cut off" in said
    assert "1.0% of base's on exam with its rival prompt" in said


@pytest.mark.parametrize(("kl", "is_readable"), [(LARGE / 2, True), (2 * LARGE, True), (9, False)])
def test_only_a_large_drift_on_prompts_that_the_model_can_read_is_in_the_verdict(
    kl, is_readable, tmp_path
):
    base, arm = subjects(right(20), arm=[right(20)])
    run = {"kl": [0.9 * kl, 1.1 * kl] * 12, "changed": [0.25] * 24, "is_readable": is_readable}
    _, row = rows = write_report(tmp_path, [base, replace(arm, drifts=[run])], {}, {})
    assert row["drift"]["low"] < metrics_in(row)["drift"] == pytest.approx(kl)
    assert ("Drift on ordinary prompts is large" in " ".join(verdicts(rows))) == (kl == 2 * LARGE)
    assert "at 25.0% of the places" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("seeds", [1, 3])
def test_with_one_seed_models_are_ranked_and_methods_are_not(seeds, tmp_path):
    arms = {f"arm{n}": [right(count)] * seeds for n, count in enumerate([95, *[30] * 7])}
    cut_off = {
        name: [[replace(a, truncated=not a.correct) for a in runs[0]]] * seeds
        for name, runs in arms.items()
    }
    tested = subjects(right(20), **cut_off)
    said = verdicts(write_report(tmp_path, tested, {}, {}), pair_rows(tested))
    _, _, rest = (tmp_path / "index.html").read_text().partition("</details>")  # the findings
    assert len(said) > 12 and (ONE_SEED in rest) == (seeds == 1)
    assert ("arm0 beats arm1" in " ".join(said)) == ("arm0 is better" in rest) == (seeds > 1)
    hedged = "these two models and not their methods: another seed could reverse it"
    assert (hedged in " ".join(said)) == ("ahead as trained here" in rest) == (seeds == 1)
