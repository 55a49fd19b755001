import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from reflectory.engine.spending import spend
from reflectory.evaluation.probes.forecasts import Forecast, combined, verdict_on
from reflectory.evaluation.probes.pilot import shortened
from reflectory.evaluation.probes.reweighting import (
    agreement,
    gain_between,
    label_shares,
    sample_shares,
)
from reflectory.evaluation.probes.rounds import Allowance
from reflectory.training.settings import Training


def classifier(seed, problems=200, labels=6):
    """Log-probabilities that favour the right label a little, and each label's score."""
    random = np.random.default_rng(seed)
    scores = np.eye(labels)[random.integers(labels, size=problems)]
    return log_softmax(random.normal(size=scores.shape) + 1.5 * scores, axis=1), scores


@pytest.mark.parametrize("factor", [0.2, 0.9, 4])
@pytest.mark.parametrize("seed", range(3))
def test_growing_surer_or_less_sure_gains_only_in_a_test_that_samples(seed, factor):
    logprobs, scores = classifier(seed)

    def gain(temperature):
        shares = (label_shares(x, temperature) for x in (logprobs, factor * logprobs))
        return gain_between(*shares, scores, 1).value

    assert gain(0) == pytest.approx(0, abs=1e-6)
    assert np.sign(gain(1)) == np.sign(factor - 1) and abs(gain(1)) > 0.01
    assert sample_shares(logprobs, (factor - 1) * logprobs, 0) == pytest.approx(1 / 6)


@pytest.mark.parametrize("seed", range(3))
def test_the_smoothed_gain_follows_the_greedy_one_with_less_noise(seed):
    logprobs, scores = classifier(seed, problems=4000)
    shifted = logprobs + 0.3 * scores + 0.2 * np.random.default_rng(9).normal(size=scores.shape)
    smooth = gain_between(label_shares(logprobs, 0), label_shares(shifted, 0), scores, 1)
    greedy = gain_between(*(np.eye(6)[x.argmax(1)] for x in (logprobs, shifted)), scores, 1)
    assert 0.6 < smooth.value / greedy.value < 1.2
    assert smooth.error < greedy.error / 2


def test_reweighted_samples_give_the_shifted_models_mean_score():
    logprobs, scores = classifier(0, problems=20)
    shift, random = scores - 0.5 * logprobs, np.random.default_rng(0)
    drawn = np.array([random.choice(6, 4000, p=np.exp(row)) for row in logprobs])
    own, moved, got = (np.take_along_axis(x, drawn, 1) for x in (logprobs, shift, scores))
    exact = (softmax(logprobs + shift, axis=1) * scores).sum(1)
    assert (sample_shares(own, moved, 1) * got).sum(1) == pytest.approx(exact, abs=0.03)


def test_agreement_runs_from_minus_one_to_one_and_skips_tied_problems():
    scores = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]])
    assert agreement(np.array([[3, 2, 1]] * 4), scores).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("parts", "verdict", "is_close"),
    [
        ([(0.2, 0.02), (0.1, 0.05)], "promising", False),
        ([(0.1, 0.05), (-0.02, 0.1)], "promising", True),
        ([(0.02, 0.05), (-0.02, 0.1)], "no_gain", True),
        ([(0, 0), (0.3, 0.1)], "no_gain", False),  # an empty signal, and a lucky pilot
        ([(0.2, 0.01), (-0.5, 0.15)], "harmful", False),  # a good signal, and a ruinous rate
    ],
)
@pytest.mark.parametrize("span", [1, 50])
def test_the_verdict_goes_by_the_forecast_unless_one_part_rules_a_gain_out(
    parts, verdict, is_close, span
):
    forecasts = [Forecast(value * span, error * span, 20, span) for value, error in parts]
    found, advice = verdict_on(combined(forecasts, 0.02), 0.02)
    assert (found, "close call" in advice) == (verdict, is_close)


def test_a_part_that_saw_a_handful_of_problems_rules_nothing_out():
    signal, swung = Forecast(0.13, 0.03, 24), Forecast(-0.59, 0.2, 6)
    assert verdict_on(combined([signal, swung], 0.02), 0.02)[0] == "promising"


def test_a_handful_of_problems_gives_no_forecast():
    assert combined([Forecast(1, 0, 3), Forecast(1, 0, 4)], 0.02) is None


def test_looking_after_every_round_rarely_stops_on_luck():
    """The true gain is the threshold itself, so every early stop is luck."""
    runs = np.random.default_rng(0).choice([-1, 0, 1], (400, 512), p=[0.14, 0.7, 0.16])
    looks = np.cumsum([len(some) for some in Allowance().rounds(range(512))])
    stops = [any(Forecast.mean_of(run[:n], 1).is_settled(0.02) for n in looks) for run in runs]
    assert np.mean(stops) < 0.025


@pytest.mark.parametrize(
    ("allowance", "taken"),
    [
        (Allowance(235), 23),
        (Allowance(-5), 0),
        (Allowance(35, guess=40), 0),
        (Allowance(0, fewest=8), 8),
        (Allowance(most=70), 70),
        (Allowance(), 100),
    ],
)
def test_rounds_take_each_problem_once_for_as_long_as_they_can_be_paid(allowance, taken):
    seen = []
    for some in allowance.rounds(range(100)):
        spend("scored", 0, 10 * len(some))
        seen += some
    assert seen == [*range(taken)]


@pytest.mark.parametrize(
    ("steps", "expected"), [(1000, (25, 8, 4)), (20, (2, 8, 4)), (8, (1, 8, 4)), (3, (1, 2, 2))]
)
def test_a_pilot_keeps_the_batch_unless_its_share_is_less_than_a_step(steps, expected):
    training = Training(steps=steps, updates_per_step=4, warmup_steps=2, learning_rate=0.3)
    short = shortened(training, steps, 0.1, 25)
    assert (short.steps, short.prompts_per_step, short.updates_per_step) == expected
    assert short.learning_rate == 0.3 and short.warmup_steps > 0
