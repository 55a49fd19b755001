"""A strategy in the report: its cost, its repairs, and the vote that it has to beat."""

import json

import pytest

from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.page import write_report
from reflectory.evaluation.report.strategies import strategies_table
from reflectory.evaluation.report.summary import comparisons_of, result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.tasks.model_calls import VOTE, ModelCall, stored_calls
from reflectory.tasks.problems import Attempt

PROBLEMS = 100


def attempt(number, role, rights, tokens=10, unusable=False):
    """Each call's reply leads in turn, and is right or wrong as listed."""
    calls = [
        ModelCall(role, str(n), False, tokens, False, (), unusable, n, right, float(right))
        for n, right in enumerate(rights)
    ]
    own = stored_calls(calls) if role else ""
    asked = f"{number:03}", f"q{number} " * 3, "1", "reply"
    return Attempt(*asked, rights[-1], False, tokens, float(rights[-1]), model_calls=own)


def subject(name, role, right_below, start="base", **keys):
    """After each call, the problems with a number under that call's limit are right."""
    run = [attempt(n, role, [n < limit for limit in right_below], **keys) for n in range(PROBLEMS)]
    if not role:
        return EvaluatedModel(name, "start", [{"test": run}])
    return EvaluatedModel(name, "student", [{"test": run}], name, start, {f"{name}-0": []})


BASE = subject("base", "", [40])
VOTED = subject("voted", VOTE, [35, 35, 70, 70, 95])


def report(*arms):
    rows = result_rows([BASE, *arms])
    return {row["name"]: row.get("strategy") for row in rows}, " ".join(verdicts(rows))


def test_a_gain_that_a_vote_of_like_cost_also_has_is_said_to_be_no_better():
    found, said = report(VOTED, subject("refined", "rewrite", [40, 50, 72]))
    own = found["refined"]
    assert (own["calls"], own["tokens"], own["draft"]) == (3, 30, 0.4)
    assert (own["repaired"], own["broke"]) == (0.32, 0)
    assert (own["vote"]["samples"], own["vote"]["gain"]) == (3, pytest.approx(0.02))
    assert "refined (refined) improved on base" in said
    assert (
        "not shown to be any better than the better of one plain reply and a majority vote of 3"
        in said
    )
    assert found["voted"]["votes"] == [[10, 0.35], [20, 0.35], [30, 0.7], [40, 0.7], [50, 0.95]]


def test_the_same_result_beats_a_smaller_vote_and_trails_a_larger_one():
    arms = [subject(f"spends{n}", "rewrite", [40, 72], tokens=n) for n in (10, 21)]
    _, said = report(VOTED, *arms)
    assert "beats the better of one plain reply and a majority vote of 2" in said
    assert "clearly worse than the better of one plain reply and a majority vote of 5" in said
    assert comparisons_of([BASE, VOTED, *arms]).count == 3 + 3 + 2


def test_a_strategy_that_changes_nothing_does_not_beat_a_vote_that_trails_the_plain_reply():
    found, said = report(subject("voted", VOTE, [5, 5]), subject("idle", "rewrite", [40, 40]))
    assert found["idle"]["vote"]["gain"] == 0 and "It beats" not in said


def test_looking_ahead_is_not_said_to_have_drafts():
    assert "first draft" in report(subject("mirror", "action", [40, 50]))[1]
    assert "first draft" not in report(subject("lookahead", "lookahead_depth", [40, 50]))[1]


def test_a_vote_that_is_missing_or_too_small_is_asked_for():
    costly = subject("costly", "rewrite", [40, 30], tokens=60, unusable=True)
    other = [subject("other", "", [40]), subject("voted", VOTE, [40], start="other")]
    found, said = report(costly, *other)
    assert found["costly"]["broke"] == 0.1 and "vote" not in found["costly"]
    assert "add an arm with `method: majority_vote` and `start: base`" in said
    assert "In 100% of its replies on test, costly had to do without a call" in said
    assert "give voted `samples: 12`" in report(costly, VOTED)[1]


def test_the_markdown_table_sets_each_strategy_beside_the_vote_of_its_cost():
    rows = result_rows([BASE, VOTED, subject("refined", "rewrite", [40, 50, 72])])
    voted, refined = (line[2:-2].split(" | ") for line in strategies_table(rows).splitlines()[2:4])
    assert voted[3:5] == ["", "50 in 5.0 calls"]
    assert refined[2].startswith("+32.0 [") and refined[2].endswith("over `base`")
    assert refined[3].startswith("+2.0 [") and refined[3].endswith("(a vote of 3, 30 tokens)")
    assert refined[4:] == ["30 in 3.0 calls", "32%", "0%", "0%"]
    assert strategies_table(result_rows([BASE])) == ""


def test_the_page_has_a_table_of_strategies(tmp_path):
    write_report(tmp_path, [BASE, VOTED, subject("refined", "rewrite", [40, 50, 72])], {}, {})
    assert "70.0% from 3, in 30 tokens" in (tmp_path / "index.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["results"][2]["strategy"]["vote"]
