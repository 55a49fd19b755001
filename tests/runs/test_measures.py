"""A mean score, from Python and in validation."""

from dataclasses import replace
from statistics import fmean

import pytest

from reflectory import ReflectoryError, compare, evaluate, train
from reflectory.tasks.measures import needs_score

PROMPTS = [f"Say {n}." for n in range(12)]
BRIEF = {"max_new_tokens": 6}


def size(completions, **_):
    return [100.0 * len(text) - 5000 for text in completions]


def always(completions, **_):
    return [3.0] * len(completions)


def test_evaluate_and_compare_follow_the_measure(start):
    rewards = [(size, 0.5), always]
    ours, theirs = (
        evaluate(start, PROMPTS, rewards, temperature=1, seed=seed, **BRIEF) for seed in (1, 2)
    )
    assert ours.measure == "score" and ours.low < ours.value < ours.high < -2000
    assert ours.value == pytest.approx(fmean(reply.score for reply in ours.replies))
    assert ours.value == pytest.approx(0.5 * ours.parts["size"] + ours.parts["always"])
    assert f"mean score {ours.value:.0f} (95% interval" in str(ours)
    found = compare(ours, theirs)
    assert found.gain == pytest.approx(ours.value - theirs.value) and found.gain
    assert found.low < 0 < found.high and str(found).startswith("Mean score -")

    by_accuracy = evaluate(start, PROMPTS, rewards, measure="accuracy", temperature=1, **BRIEF)
    assert by_accuracy.value == by_accuracy.accuracy == 0
    with pytest.raises(ReflectoryError, match="differ in their measure"):
        compare(ours, by_accuracy)
    with pytest.raises(ReflectoryError, match="`measure`"):
        evaluate(start, PROMPTS, size, measure="mean")


@pytest.mark.parametrize("offset", [-100, 100])
def test_a_function_whose_replies_are_all_wrong_or_all_right_is_compared_by_score(start, offset):
    def rating(response, truncated):
        return offset + len(response) / 10

    ours, theirs = (
        evaluate(start, PROMPTS, rating, temperature=1, seed=seed, **BRIEF) for seed in (1, 2)
    )
    ours, theirs = (
        replace(one, replies=[replace(reply, truncated=False) for reply in one.replies])
        for one in (ours, theirs)
    )
    found = compare(ours, theirs)
    assert found.measure == "score" and found.accuracy == found.baseline_accuracy == (offset > 0)
    assert found.gain == pytest.approx(ours.score - theirs.score) and found.gain
    chosen = evaluate(start, PROMPTS, rating, measure="accuracy", temperature=1, **BRIEF)
    assert compare(ours, chosen).measure == "accuracy"


def test_the_best_step_of_such_a_function_is_kept_and_its_problems_are_remembered(
    start, capsys, monkeypatch
):
    scores = iter([0.1, 0.2, 0.1, 0.3, 0.6, 0.7, 0.2, 0.4])  # of the start, and of each step

    def similarity(question, response, truncated):
        return next(scores) if "?" in question else len(response) / 100

    # The tiny model never stops, and only replies that did are looked at.
    finished = lambda found: needs_score([replace(a, truncated=False) for a in found])  # noqa: E731
    monkeypatch.setattr("reflectory.training.validation.needs_score", finished)
    trained = train(
        *(start, PROMPTS[:5], similarity),
        method={"name": "grpo", "rollouts": 2},
        validation_problems=["Checked?", "Is it raining?"],
        validation={"every_steps": 1, "keep": "best"},
        output_dir="out",
        **{"steps": 3, "prompts_per_step": 2, **BRIEF},
    )
    assert trained.kept_step == 2 and trained.history[1]["validation/score"] == pytest.approx(0.65)
    evaluate(trained, PROMPTS[5:], similarity, **BRIEF)
    assert "trained on" not in capsys.readouterr().err
    evaluate(trained, PROMPTS[3:], similarity, **BRIEF)
    assert "trained on 2 of these 9 problems" in capsys.readouterr().err


def test_the_step_with_the_best_score_is_kept(start, capsys):
    scores = iter([-5.0, -30.0, -10.0, -20.0])  # the start is best, but it is no step

    def planned(prompts, completions, **_):
        return [next(scores)] if prompts == ["Checked?"] else size(completions)

    trained = train(
        *(start, PROMPTS, [planned, always]),
        method={"name": "grpo", "rollouts": 2},
        validation_problems=["Checked?"],
        validation={"every_steps": 1, "keep": "best"},
        output_dir="out",
        **{"steps": 3, "prompts_per_step": 2, **BRIEF},
    )
    assert trained.kept_step == 2
    assert [step["validation/score"] for step in trained.history] == [-27, -7, -17]
    assert trained.history[0]["validation/reward/planned"] == -30
    assert [step.get("validation/at_start") for step in trained.history] == [-2, None, None]
    said = capsys.readouterr().err
    assert "Step 2: validation mean score -7\n" in said and "(always 3, planned -" in said
