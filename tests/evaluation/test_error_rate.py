"""How often a whole report finds a difference that is not there, and one that is."""

from statistics import fmean

import numpy as np
import pytest
from scipy.special import expit

from reflectory.evaluation.comparisons import Comparisons
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.evaluation.scores import Scores
from reflectory.evaluation.statistics import Table
from reflectory.tasks.problems import Attempt, question_id

# How much problems differ in ease, in logits. Two equal models then disagree on 15%, 23% or half
# of the problems. The default recipe's models disagree with their starts on 15 to 36%.
CLOSE, PAIRED, INDEPENDENT = 5, 3, 0
TEN_POINTS = {CLOSE: 1.345, PAIRED: 0.885, INDEPENDENT: 0.4055}  # the lifts from 50% to 60%


def simulated(
    random, copies=(1,) * 300, ease=PAIRED, lift=0, seeds=1, noise=0, samples=1, arms=8, rival=False
):
    """[seeds, problems] scores by name and benchmark. Only `arm0` can be any better than `start`.

    Each problem appears as often as `copies` says, and its copies score alike.
    """
    eases = {f"exam{n}": ease * random.normal(size=len(copies)) for n in range(4)}

    def scores(lift, seeds, noise):
        shift = lift + noise * random.normal(size=(seeds, 1))
        right = {name: random.binomial(samples, expit(e + shift)) for name, e in eases.items()}
        return {name: np.repeat(count / samples, copies, axis=1) for name, count in right.items()}

    trained = {f"arm{n}": scores(0 if n else lift, seeds, noise) for n in range(arms)}
    return {"start": scores(0, 1, 0), **trained, **({"rival": scores(0, 1, 0)} if rival else {})}


def comparisons(report, copies=(1,) * 300):
    """What the report's rows come from, without the replies that make those slow to simulate."""
    groups = np.repeat(range(len(copies)), copies)

    def scores(shares):
        table = Table(shares, groups)
        return Scores(table.mean, lambda _: table)

    found = {name: {b: scores(shares) for b, shares in own.items()} for name, own in report.items()}
    rivals = {"start": found.pop("rival", {})}
    return Comparisons(found, {name: "start" for name in found if name != "start"}, rivals)


def differences(made):
    gains = [(arm, "start", benchmark) for arm in made.starts for benchmark in made.benchmarks]
    leads = [(arm, benchmark) for arm in made.starts for benchmark in made.rivals["start"]]
    found = {key: made.difference(*key) for key in (*gains, *made.pairs())}
    return found | {key: made.over_rival(*key) for key in leads}


def false_rate(reports, copies=(1,) * 300, **world):
    random = np.random.default_rng(0)
    made = (comparisons(simulated(random, copies, **world), copies) for _ in range(reports))
    return fmean(any(d.low > 0 or d.high < 0 for d in differences(m).values()) for m in made)


def power(reports, ease, **world):
    random = np.random.default_rng(0)
    worlds = (simulated(random, ease=ease, lift=TEN_POINTS[ease], **world) for _ in range(reports))
    return fmean(
        made.difference("arm0", "start", benchmark).low > 0
        for made in map(comparisons, worlds)
        for benchmark in made.benchmarks
    )


WORLDS = {
    "independent": {"ease": INDEPENDENT},
    "paired": {},
    "small": {"copies": (1,) * 15, "ease": INDEPENDENT},
    "five samples": {"copies": (1,) * 30, "samples": 5},
    "ten copies": {"copies": (10,) * 30, "ease": INDEPENDENT},
    "uneven copies": {"copies": (20, 10, 10, 5, 5, *(1,) * 250), "ease": INDEPENDENT},
    "three seeds": {"seeds": 3},
    "three noisy seeds": {"seeds": 3, "noise": 0.45},  # their accuracies spread by 5 points
    "two noisy seeds": {"seeds": 2, "noise": 0.45},
    # A rival that is just as good as the plain prompt leaves the most room for error.
    "independent, with a rival": {"ease": INDEPENDENT, "rival": True},
    "paired, with a rival": {"rival": True},
}


@pytest.mark.parametrize(
    ("world", "reports"),
    [
        ("independent", 600),
        ("small", 200),
        ("ten copies", 200),
        ("three noisy seeds", 100),
        ("paired, with a rival", 200),
    ],
)
def test_eight_null_arms_on_four_benchmarks_are_rarely_told_apart(world, reports):
    assert false_rate(reports, **WORLDS[world]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
def test_that_holds_in_every_world_over_many_reports(world):
    assert false_rate(2000, **WORLDS[world]) <= 0.05


@pytest.mark.parametrize(
    ("world", "least"),
    [
        ({"ease": CLOSE}, 0.8),
        ({"ease": PAIRED}, 0.55),
        ({"ease": PAIRED, "rival": True}, 0.5),
        ({"ease": PAIRED, "samples": 4}, 0.99),
        ({"ease": PAIRED, "seeds": 3}, 0.7),
        ({"ease": INDEPENDENT}, 0.15),
        ({"ease": INDEPENDENT, "samples": 4}, 0.9),
    ],
    ids=str,
)
def test_ten_points_on_300_problems_are_still_found(world, least):
    assert power(100, **world) >= least


def as_subjects(report, questions):
    def run(shares):
        pairs = zip(questions, shares, strict=True)
        return [Attempt(question_id(q), q, "1", "R", bool(right), False, 5) for q, right in pairs]

    subjects = []
    for name, own in report.items():
        seeds = range(len(own["exam0"]))
        runs = [{benchmark: run(table[seed]) for benchmark, table in own.items()} for seed in seeds]
        trained = "grpo", "start", {f"{name}-{seed}": [] for seed in seeds}
        role = {"start": "start", "arm1": "teacher"}.get(name, "student")
        subjects.append(EvaluatedModel(name, role, runs, *(() if name == "start" else trained)))
    return subjects


def numbered(copies):
    stories = [
        f"A farmer packs {11 + 7 * n} pears into crates of {3 + n}. How many pears are left over?"
        for n in range(len(copies))
    ]
    return [f"{n}. {story}" for n, story in enumerate(np.repeat(stories, copies), 1)]


def test_the_report_shows_the_intervals_that_are_simulated():
    copies = (6, 3, *(1,) * 60)
    report = simulated(np.random.default_rng(0), copies, lift=4, seeds=3, noise=0.3, arms=3)
    subjects = as_subjects(report, numbered(copies))
    rows, pairs = result_rows(subjects), pair_rows(subjects)
    shown = {
        (r["name"], "start", r["benchmark"]): (r["gain_low"], r["gain_high"]) for r in rows[4:]
    }
    for pair in pairs:
        interval = shown[pair["first"], pair["second"], pair["benchmark"]] = (
            pair["low"],
            pair["high"],
        )
        assert interval == (pair["corrected_low"], pair["corrected_high"])
        assert ("sought" not in pair) == (pair["low"] > 0)
    expected = differences(comparisons(report, copies))
    assert shown == {key: pytest.approx((d.low, d.high)) for key, d in expected.items()}
    said = "\n".join(verdicts(rows, pairs))
    assert said.count("improved on") == sum(r["gain_low"] > 0 for r in rows[4:]) > 0
    assert "all 24 gains and differences" in said
    assert "The 69 problems of exam0 count as 62" in said


def test_five_questions_numbered_twenty_ways_are_five_problems():
    def gain(copies):
        right = {"start": [0, 0, 0, 1, 1], "arm0": [0, 1, 1, 1, 1]}
        report = {name: {"exam0": [np.repeat(own, copies)]} for name, own in right.items()}
        row = result_rows(as_subjects(report, numbered([copies] * 5)))[1]
        return [row[key] for key in ("distinct_problems", "low", "high", "gain_low", "gain_high")]

    assert gain(20) == pytest.approx(gain(1)) and gain(20)[3] < 0


def test_worlds_that_open_alike_are_separate_problems():
    opening = "You stand in a workshop with a saw, a plank and some nails. Build the shelf in room"
    episodes = [
        Attempt(question_id(text, seed), text, "", "R", True, False, 5, dialogue=("go", "done"))
        for seed, text in enumerate([opening, opening, f"Think first. {opening}"])
    ]
    assert Scores.of(episodes).distinct_problems == 3
