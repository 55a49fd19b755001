"""Gains that may be the judge's taste, or only length."""

from dataclasses import replace

import numpy as np
import pytest
from scored import exam, subjects

from reflectory.evaluation.equal_length import gain_at_equal_length
from reflectory.evaluation.report.judges import reward_trend, sorted_judges
from reflectory.evaluation.report.summary import result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.settings import parse
from reflectory.tasks.graders.dispatch import AnyGrader

RISING = [{"reward": step / 20} for step in range(20)]
FLAT = [{"reward": step % 2} for step in range(20)]
OURS, THEIRS = {"function": "a.py:ours"}, {"function": "a.py:theirs"}


def judges(tested, *trained):
    tested, *trained = (parse(AnyGrader, given, "", "") for given in (tested, *trained))
    return sorted_judges(tested, trained)


def said(found, words):
    return [sentence for sentence in verdicts(result_rows(found)) if words in sentence]


def noisy(seed, lift=0.0):
    return np.random.default_rng(seed).normal(lift, 0.5, 200)


@pytest.mark.parametrize(
    ("tested", "trained_against", "others"),
    [
        (OURS | {"measure": "score", "timeout_seconds": 9}, ["headline"], []),
        (THEIRS, [], ["headline"]),
        ({"rewards": {"a": OURS, "b": THEIRS | {"weight": 0}}}, ["headline"], ["reward/b"]),
        ({"rewards": {"a": OURS | {"weight": 0}, "b": THEIRS}}, ["reward/a"], ["headline"]),
        ({"rewards": {"a": OURS, "b": THEIRS}}, ["reward/a"], ["reward/b"]),
        (
            {"rewards": {"a": OURS, "n": {"name": "length", "most": 9, "weight": 0}}},
            ["headline"],
            [],
        ),
    ],
)
def test_judges_are_told_apart_by_their_settings(tested, trained_against, others):
    trained = {"rewards": {"mine": OURS | {"weight": 3}, "watched": THEIRS | {"weight": 0}}}
    assert judges(tested, trained) == {"trained_against": trained_against, "other_judges": others}


def test_two_ways_to_read_an_answer_are_one_judge():
    assert judges("choice", "numeric")["other_judges"] == []


@pytest.mark.parametrize(
    ("history", "lift", "grader", "finding"),
    [
        (RISING, 0, THEIRS, "shows no clear gain"),
        (RISING, -1, THEIRS, "shows a loss"),
        (RISING, 1, THEIRS, None),
        (FLAT, 0, THEIRS, None),
        (RISING, 0, OURS, None),
    ],
)
def test_a_rising_reward_is_set_against_the_tests_own_judge(history, lift, grader, finding):
    base, arm = subjects(exam(noisy(0)), history, arm=[exam(noisy(1, lift))])
    found = said([base, replace(arm, judges={"exam": judges(grader, OURS)})], "part ways")
    assert len(found) == bool(finding)
    for sentence in found:
        assert "rose from 0.1 to 0.85, but the grader of exam" in sentence and finding in sentence


@pytest.mark.parametrize(("lift", "fires"), [(0, True), (0.5, False)])
def test_a_clear_gain_is_set_against_a_reward_that_is_only_measured(lift, fires):
    def run(paid, watched):
        return exam(paid, parts=[{"a": a, "b": b} for a, b in zip(paid, watched, strict=True)])

    grader = {"rewards": {"a": OURS, "b": THEIRS | {"weight": 0}}}
    base, arm = subjects(run(noisy(0), noisy(1)), FLAT, arm=[run(noisy(2, 1), noisy(3, lift))])
    found = said([base, replace(arm, judges={"exam": judges(grader, grader)})], "part ways")
    assert ["but the reward b on exam" in sentence for sentence in found] == [True] * fires


def test_a_judge_that_gives_full_marks_does_not_part_ways():
    def run(paid):
        return exam(paid, parts=[{"a": a, "b": 1.0} for a in paid])

    grader = {"rewards": {"a": OURS, "b": THEIRS | {"weight": 0}}}
    base, arm = subjects(run(noisy(0)), FLAT, arm=[run(noisy(2, 1))])
    assert not said([base, replace(arm, judges={"exam": judges(grader, grader)})], "part ways")


def test_a_gain_beside_far_shorter_replies_is_not_put_down_to_length_by_chance():
    def run(random, share, tokens):
        lengths = (tokens * random.lognormal(0, 0.3, 200)).round()
        return exam(1.0 * (random.random(200) < share), tokens=lengths)

    randoms = map(np.random.default_rng, range(20))
    found = (subjects(run(r, 0.3, 150), arm=[run(r, 0.6, 45)]) for r in randoms)
    assert sum(bool(said(one, "goes with length")) for one in found) <= 2


def test_noise_is_rarely_taken_for_a_rising_reward():
    curves = np.random.default_rng(0).normal(size=(300, 25))
    assert sum(reward_trend([[{"reward": r} for r in curve]])["rose"] for curve in curves) < 15


def replies(seed, factor, taste, skill):
    """A start and an arm whose replies are `factor` times as long. The judge has this taste."""
    random = np.random.default_rng(seed)
    usual, ease = random.lognormal(4, 0.5, 200), random.normal(size=200)

    def run(factor, skill):
        tokens = (factor * usual * random.lognormal(0, 0.4, 200)).round()
        return exam(ease + skill + taste(tokens) + random.normal(0, 0.3, 200), tokens=tokens)

    return run(1, 0), run(factor, skill)


@pytest.mark.parametrize(
    ("factor", "taste", "skill", "fires"),
    [
        (2, np.log, 0, True),
        (2, lambda tokens: tokens / 100, 0.1, True),
        (0.5, lambda tokens: -np.sqrt(tokens) / 3, 0, True),
        (2, np.zeros_like, 0.5, False),
        (1, np.log, 0.5, False),
        (0.5, np.log, 1.5, False),
        (1.3, np.log, 1, False),
    ],
)
def test_a_gain_that_goes_with_length_gets_a_caution(factor, taste, skill, fires):
    for seed in range(5):
        start, arm = replies(seed, factor, taste, skill)
        assert said(found := subjects(start, arm=[arm]), "improved on")
        assert len(said(found, "with length")) == fires


def test_the_interval_at_equal_length_covers_the_true_skill():
    pairs = (replies(seed, 2, np.log, 0.3) for seed in range(100))
    found = [gain_at_equal_length([arm], [start]) for start, arm in pairs]
    assert sum(one.low <= 0.3 <= one.high for one in found) >= 93
    assert np.mean([one.value for one in found]) == pytest.approx(0.3, abs=0.02)


def test_nothing_is_left_of_a_gain_if_every_reply_grew_alike():
    start, arm = exam(noisy(0), tokens=[10] * 200), exam(noisy(1, 1), tokens=[30] * 200)
    [sentence] = said(subjects(start, arm=[arm]), "with length")
    assert "from 10 to 30 tokens" in sentence


def test_accuracy_is_not_put_down_to_length_where_no_two_replies_are_alike_in_it():
    """The start says "There are 6 shapes", or a longer and wrong count. The arm says "6"."""
    place = np.arange(150)
    before = exam(place < 34, "accuracy", tokens=np.where(place < 90, 7, 10))
    after = exam(place % 5 < 3, "accuracy", tokens=np.full(150, 3))
    assert gain_at_equal_length([after], [before]) is None
